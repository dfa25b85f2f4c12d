"""The one exception that reaches users as a line and not as a traceback."""


class UserError(Exception):
    """A failure that the user can mend. The message reads `FILE: cause; remedy`."""
