"""A folder with a peft adapter, which names the model that it was trained on."""

import re
import warnings
from pathlib import Path
from typing import Any

from intervene.errors import InputError

_HEAD_WEIGHT = re.compile(r"\.(classifier|score)(\.out_proj)?\.weight$")


def is_adapter(folder: Path) -> bool:
    """Whether `folder` holds an adapter and no model of its own."""
    return (folder / "adapter_config.json").is_file() and not (folder / "config.json").exists()


class Adapter:
    """The adapter in `folder`.

    Attributes:
        base: The name of the model that it adapts.
        revision: That model's revision, if the adapter records one.
        classifies: Whether it adds a head that classifies sequences.
    """

    def __init__(self, folder: str) -> None:
        try:
            import peft
        except ImportError:
            raise InputError(f"{folder} is a peft adapter. Run: pip install peft") from None
        self.folder = folder
        self._peft = peft
        try:
            config = peft.PeftConfig.from_pretrained(folder)
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"adapter_config.json in {folder} cannot be read: {error}") from error
        if not any(Path(folder).glob("adapter_model.*")):
            raise InputError(f"{folder} has no adapter_model.safetensors.")
        if config.is_prompt_learning:
            raise InputError(f"{folder} adds positions to the prompt, so sites cannot be placed.")
        if not config.base_model_name_or_path:
            raise InputError(
                f"{folder} does not name its model. Fill base_model_name_or_path in its "
                "adapter_config.json."
            )
        self.base: str = config.base_model_name_or_path
        self.revision: str | None = config.revision
        self.classifies: bool = config.task_type == "SEQ_CLS"

    @property
    def classes(self) -> int | None:
        """The number of classes of the head that was saved with the adapter, if one was."""
        for key, weight in self._weights().items():
            if _HEAD_WEIGHT.search(key):
                return len(weight)
        return None

    def supplies(self, key: str) -> bool:
        """Whether the adapter brings the model's weight `key`, as it does a new head's."""
        return any(saved_key.endswith(f".{key}") for saved_key in self._weights())

    def applied_to(self, net: Any) -> Any:
        """`net` with the adapter. Raises if a layer has no saved weights, and so does nothing."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*missing adapter keys")
                return self._peft.PeftModel.from_pretrained(net, self.folder).eval()
        except (RuntimeError, ValueError, UserWarning) as error:
            cause = " ".join(str(error).split())[:300]
            raise InputError(f"{self.folder} does not fit {self.base}: {cause}") from error

    def _weights(self) -> dict[str, Any]:
        return dict(self._peft.load_peft_weights(self.folder, device="cpu"))
