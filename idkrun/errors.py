"""The exceptions whose messages are shown to users, and a helper that suggests a valid choice."""

from collections.abc import Iterable
from difflib import get_close_matches

_MAX_LISTED_CHOICES = 20


class InputError(ValueError):
    """An invalid file, setting or argument. The message names the location, the value and the fix."""


class RunError(RuntimeError):
    """A failure that the input did not cause. The message says what is saved and how to resume."""


def suggest_choice(name: object, choices: Iterable[object]) -> str:
    """Return a sentence that suggests the choice closest to the unknown `name`, or lists `choices` if none is close."""
    choice_by_casefold = {str(choice).casefold(): str(choice) for choice in choices}
    close_matches = get_close_matches(str(name).casefold(), choice_by_casefold, n=1)
    if close_matches:
        return f"Did you mean {choice_by_casefold[close_matches[0]]!r}?"
    distinct_choices = list(choice_by_casefold.values())
    listed_choices = ", ".join(distinct_choices[:_MAX_LISTED_CHOICES])
    ending = ", ..." if len(distinct_choices) > _MAX_LISTED_CHOICES else "."
    return f"Choose from: {listed_choices}{ending}"
