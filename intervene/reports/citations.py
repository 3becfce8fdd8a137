"""The papers that a report's methods cite."""

from typing import NamedTuple


class Paper(NamedTuple):
    """`authors` is how a sentence names them."""

    authors: str
    year: int
    title: str
    arxiv: str

    def __str__(self) -> str:
        return f"({self.authors}, {self.year})"


DAS = Paper(
    "Geiger et al.",
    2023,
    "Finding Alignments Between Interpretable Causal Variables and Distributed Neural "
    "Representations",
    "2303.02536",
)
DIVERGENCE = Paper(
    "Grant et al.",
    2025,
    "Addressing Divergent Representations from Causal Interventions on Neural Networks",
    "2511.04638",
)
PATCHING = Paper(
    "Meng et al.", 2022, "Locating and Editing Factual Associations in GPT", "2202.05262"
)
EAP = Paper(
    "Syed et al.",
    2023,
    "Attribution Patching Outperforms Automated Circuit Discovery",
    "2310.10348",
)
EAP_IG = Paper(
    "Hanna et al.",
    2024,
    "Have Faith in Faithfulness: Going Beyond Circuit Overlap When Finding Model Mechanisms",
    "2403.17806",
)
RELP = Paper(
    "Rezaei Jafari et al.",
    2025,
    "RelP: Faithful and Efficient Circuit Discovery in Language Models via Relevance Patching",
    "2508.21258",
)
MIB = Paper("Mueller et al.", 2025, "MIB: A Mechanistic Interpretability Benchmark", "2504.13151")
STEERING = Paper(
    "Rimsky et al.", 2023, "Steering Llama 2 via Contrastive Activation Addition", "2312.06681"
)
REFT = Paper("Wu et al.", 2024, "ReFT: Representation Finetuning for Language Models", "2404.03592")
ACE = Paper(
    "Chattopadhyay et al.", 2019, "Neural Network Attributions: A Causal Perspective", "1902.02302"
)
PAPERS = DAS, DIVERGENCE, PATCHING, EAP, EAP_IG, RELP, MIB, STEERING, REFT, ACE


def cited_in(text: str) -> list[Paper]:
    """The papers that `text` cites, in the order of a list of references."""
    return sorted(paper for paper in PAPERS if str(paper) in text)
