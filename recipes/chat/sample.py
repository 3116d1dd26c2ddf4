"""Sample conversations: the information desk of a railway that does not exist."""

import json
import random
from pathlib import Path

from trainkit.recipes.generated import once

_PLATFORMS = {"Aldermoor": 1, "Brackwater": 2, "Cinderford Halt": 3, "Dunlin Bay": 4, "Eastmarch": 5, "Foxhollow": 6}
_WHERE = (
    "Where does the train to {town} leave from?",
    "Which platform do I need for {town}?",
    "I want to go to {town}.",
    "How do I get to {town}?",
    "Is there a train to {town} today?",
    "Good morning! I am visiting a friend in {town}. Where should I wait?",
    "{town}, please.",
    "I have never been here before, and I have to be in {town} by this evening. Can you help?",
)
_MORE = {
    "Can I take my bicycle?": "Yes. Bicycles travel free, in the last carriage.",
    "Where do I buy a ticket?": "At the green machines in the hall, or from the guard.",
    "Is there anything to eat on board?": "A trolley comes round with tea and sandwiches.",
}


def generate() -> Path:
    def write(folder: Path) -> None:
        draw, lines = random.Random(0), []
        for town, platform in _PLATFORMS.items():
            for question in _WHERE:
                turns = [question.format(town=town), f"Trains to {town} leave from platform {platform}. Mind the gap!"]
                for more in draw.sample(sorted(_MORE), draw.randrange(3)):
                    turns += [more, _MORE[more]]
                messages = [{"role": ("user", "assistant")[i % 2], "content": each} for i, each in enumerate(turns)]
                lines.append(json.dumps({"messages": messages}) + "\n")
        (folder / "chats.jsonl").write_text("".join(lines))

    return once("railway-desk", "made-up conversations at a railway's information desk", write)
