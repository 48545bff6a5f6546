"""Show text from a model without letting it steer the terminal."""


def printable(text: object) -> str:
    """One line, in which each control character is written as its escape."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def printable_lines(text: object) -> str:
    return "\n".join(map(printable, str(text).expandtabs().split("\n")))
