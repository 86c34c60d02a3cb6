"""`Findings`: what reading the inputs has to tell the user, apart from errors."""

from collections import Counter
from dataclasses import dataclass, field

from fastloader.text.fields import unread_warning

LEFT_OFF = "records whose final reply is left off"  # counted without a warning, since `prompts=True` asks for it
_LOST = "the rest of "  # starts the kind of a hint about a file that was abandoned
_MAX_NAMED = 10  # abandoned files that a warning names


@dataclass
class Findings:
    """Each task makes one, and the caller adds them up.

    Attributes:
        skipped, altered: counts of records, by reason.
        characters: the estimate that `TextFields` keeps of the text in each field, for the warning about unread text.
        sampled: with `sample`, the bytes of each file whose records were read.
        hints: warnings by kind, so that each kind is given once.
    """

    skipped: Counter[str] = field(default_factory=Counter)
    altered: Counter[str] = field(default_factory=Counter)
    characters: Counter[str] = field(default_factory=Counter)
    sampled: Counter[str] = field(default_factory=Counter)
    hints: dict[str, str] = field(default_factory=dict)

    def add(self, other: "Findings") -> None:
        for name in "skipped", "altered", "characters", "sampled":
            getattr(self, name).update(getattr(other, name))
        self.hints = other.hints | self.hints

    def add_lost_file(self, where: str, message: str) -> None:
        """Records that the rest of a file was skipped."""
        self.hints[_LOST + where] = message

    def warnings(self) -> dict[str, str]:
        """Returns the messages to log, by kind."""
        altered = {what: f"{count:,} {what}." for what, count in self.altered.items() if what != LEFT_OFF}
        hints = {kind: message for kind, message in self.hints.items() if not kind.startswith(_LOST)}
        if lost := sorted(self.hints[kind] for kind in self.hints.keys() - hints.keys()):
            first_few = "\n  ".join(lost[:_MAX_NAMED]) + "\n  ..." * (len(lost) > _MAX_NAMED)
            heading = f"Each of these files ({len(lost):,}) had an error, and the rest of it was skipped"
            hints[f"{_LOST}{len(lost)}"] = f"{heading}:\n  {first_few}"
        return hints | altered | ({"unread": unread} if (unread := unread_warning(self.characters)) else {})
