"""Student's t for a 95% interval."""

# By degrees of freedom. Between two entries the larger value is taken, which errs on the wide side.
_TABLE = {1: 12.71, 2: 4.31, 3: 3.19, 4: 2.78, 5: 2.58, 6: 2.45, 7: 2.37, 9: 2.27, 14: 2.15, 24: 2.07}
_TABLE |= {40: 2.03, 120: 1.98}


def student_t(samples: int) -> float:
    return min(value for freedom, value in _TABLE.items() if freedom < samples)
