"""Plain functions as tools. An agent lists them as "calendar_tools"."""

from datetime import date

from prometheus import tool


@tool(read_only=True)
def today() -> date:
    """Today's date."""
    return date.today()


@tool(read_only=True)
def days_between(start: date, end: date) -> int:
    """Count the days from one date to another.

    Args:
        start: The earlier date.
        end: The later date.
    """
    return (end - start).days
