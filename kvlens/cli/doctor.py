"""`kvlens doctor`"""

from dataclasses import asdict

import typer

from kvlens.cli import shared
from kvlens.runs import SCHEMA


def doctor(as_json: shared.AsJson = False) -> None:
    """List versions and devices, try each backend, and give the fix for whatever fails."""
    from kvlens.experiments.doctor import examine, versions

    with shared.showing_progress() as watch:
        checks = list(examine(watch))
    failed = sum(check.status == "fail" for check in checks)
    if as_json:
        shared.print_json(
            {"schema": SCHEMA, "ok": not failed, "versions": versions(), "checks": list(map(asdict, checks))}
        )
    else:
        # Plain lines, not a table: a fix must survive being copied.
        lines, width = [], max(len(check.name) for check in checks)
        for section in dict.fromkeys(check.section for check in checks):
            lines.append(section.capitalize())
            for check in (check for check in checks if check.section == section):
                status = check.status.upper() if check.status == "fail" else check.status
                lines.append(f"  {status}  {check.name:{width}}  {check.detail}")
                lines += [f"        Fix: {check.fix}"] if check.fix else []
        lines.append(f"\n{failed} of {len(checks)} checks failed." if failed else "\nNothing failed.")
        print(shared.plain("\n".join(lines)))
    if failed:
        raise typer.Exit(1)
