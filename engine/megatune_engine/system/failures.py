"""A library's exception as part of a message to the user."""


def first_line(failure: Exception) -> str:
    text = str(failure).strip().partition("\n")[0].rstrip(".")
    return text if type(failure) is NotImplementedError else f"{type(failure).__name__}: {text}"
