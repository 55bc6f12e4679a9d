"""What Gradio's handlers take and give."""

from collections.abc import Mapping
from typing import Any

Values = Mapping[Any, Any]  # inputs, by component
Updates = dict[Any, Any]  # outputs, by component
