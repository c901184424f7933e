"""The date that is stored with a result."""

import datetime


def get_current_date() -> str:
    """Return today's date in UTC, as YYYY-MM-DD."""
    return datetime.datetime.now(datetime.UTC).date().isoformat()
