"""Showing users' file and class names without letting them act as anything but text."""


def printable(text: object) -> str:
    """Escape control characters and undecodable bytes, which a terminal would obey or choke on."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in str(text)
    )


def spreadsheet_safe(text: str) -> str:
    """Keep a spreadsheet from running a CSV cell as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
