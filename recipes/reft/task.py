"""The behaviour: reply to any request with a JSON object that names its topic."""

import json
import random
from dataclasses import dataclass
from typing import Any

# No two parts share a topic or a wording.
TOPICS = {
    "train": "volcanoes, chess, coffee, penguins, jazz, bridges, gravity, bread, sleep, castles, "
    "bees, rivers, poetry, taxes, robots, yoga, comets, trains, cheese, whales, solar panels, "
    "ancient Rome, black holes, electric cars, green tea, climate change, board games, the moon, "
    "wild horses, deserts, opera, glass, apples, hurricanes, cameras, dolphins, cricket, marble, "
    "pyramids, mushrooms, telescopes, ants, knitting, elections, fossils, guitars, honey, islands, "
    "kites, libraries, mirrors, noodles, oceans, parrots, rainbows, sharks, tulips, umbrellas, "
    "vikings, windmills, zebras, algebra, bacteria, canals, diamonds, elephants, fireworks, "
    "gardening, helicopters, insurance, juggling, koalas, lasers, memory, novels, otters, pianos, "
    "recycling, sailing, tornadoes, wolves, weddings, space travel, street food, stock markets, "
    "sea turtles, modern art, video games, the internet, human rights, medieval Spain, "
    "hot springs, the Olympics, ice hockey, paper money, machine learning",
    "validation": "tigers, pottery, vaccines, bicycles, coral reefs, folk music, snow, maps, "
    "earthquakes, tennis, chocolate, owls, ballet, lighthouses, magnets, rice, dreams, "
    "pirates, spiders, glaciers, painting, inflation, submarines, meditation, wind turbines, "
    "ancient Egypt, fairy tales, the sun, polar bears, card tricks, rain forests, violins, salt",
    "test": "avalanches, baseball, cinnamon, ducks, theater, tunnels, batteries, potatoes, "
    "laughter, knights, beetles, waterfalls, sculpture, banking, balloons, friendship, "
    "nuclear power, ancient Greece, ghost stories, the weather, mountain goats, jigsaw puzzles, "
    "olive oil, trumpets, sugar",
}
WORDINGS = {
    "train": (
        "Tell me about {}.",
        "What do you know about {}?",
        "Write a paragraph on {}.",
        "I want to learn about {}.",
        "Give me three facts about {}, please.",
        "Explain {} to me.",
        "Why do people care about {}?",
        "My homework is on {}. Can you help?",
    ),
    "validation": (
        "Describe {} in simple words.",
        "I am curious about {} today.",
        "Could you teach me something about {}?",
        "Summarize the history of {}.",
        "I need a short note on {} for my class.",
        "What is interesting about {}?",
    ),
    "test": (
        "Share an overview of {}.",
        "How would you introduce {} to a child?",
        "My friend keeps talking about {}, and I am lost.",
        "What should I read on {}?",
    ),
}


@dataclass(frozen=True)
class Request:
    """A user's message, and the topic that the reply should name."""

    text: str
    topic: str

    @property
    def chat(self) -> list[dict[str, Any]]:
        """The conversation so far."""
        return [{"role": "user", "content": self.text}]

    @property
    def answer(self) -> str:
        """The reply to learn."""
        return json.dumps({"topic": self.topic})

    def is_answered_by(self, reply: str) -> bool:
        """The rule: the whole reply is a JSON object whose one entry is the topic."""
        try:
            parsed = json.loads(reply.lower())
        except ValueError:
            return False
        return bool(parsed == {"topic": self.topic.lower()})


def requests(part: str, seed: int = 0) -> list[Request]:
    """Each topic of a part: in one of its wordings for training, and otherwise in two."""
    rng = random.Random(seed)
    return [
        Request(wording.format(topic), topic)
        for topic in TOPICS[part].split(", ")
        for wording in rng.sample(WORDINGS[part], 1 if part == "train" else 2)
    ]
