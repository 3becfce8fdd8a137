"""Loading a model by name: first its architecture alone, and then its weights."""

import argparse
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils import logging as hf_logging

from intervene.cli.adapters import Adapter, is_adapter
from intervene.cli.placement import Placement
from intervene.errors import InputError, suggest
from intervene.model import IntervenableModel
from intervene.utils.warn import warn

# The class of a checkpoint for another task, such as GPT2ForTokenClassification.
_OTHER_TASK = re.compile(r"For(?!CausalLM|ConditionalGeneration)[A-Z]")


class Checkpoint:
    """The model that the arguments name.

    Attributes:
        name: Its id or folder.
        base: Where its config and weights are. For an adapter, that is the model that it adapts.
        uses_images: Whether the command's prompts have images, so that a processor is needed.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        self.name: str = args.model
        self.options = {"revision": args.revision, "trust_remote_code": args.trust_remote_code}
        self.is_quiet: bool = getattr(args, "quiet", False)
        self.adapter: Adapter | None = None
        self.uses_images = False
        self.image_options: dict[str, Any] = getattr(args, "image_options", None) or {}
        is_path = _is_path(self.name)
        self.base = self.name = _expanded(self.name)
        if is_adapter(Path(self.name)):
            if args.revision is not None:
                raise InputError(f"{self.name} is a folder, so it has no --revision.")
            self.adapter = Adapter(self.name)
            self.base = _expanded(self.adapter.base)
            is_path = _is_path(self.adapter.base)
            self.options["revision"] = self.adapter.revision
        if is_path and not Path(self.base, "config.json").is_file():
            whose = f", which {self.name} adapts," if self.adapter else ""
            raise InputError(f"{self.base}{whose} is not a model's folder: it has no config.json.")
        if args.trust_remote_code and args.revision is not None:
            self._pin_code()
        with self._loading():
            self.config: Any = transformers.AutoConfig.from_pretrained(self.base, **self.options)
        self.auto_map: dict[str, str] = getattr(self.config, "auto_map", None) or {}
        self.architecture: str = (self.config.architectures or [""])[0]
        if self.adapter and self.adapter.classifies:
            self.architecture = "ForSequenceClassification"
            self.config.num_labels = self.adapter.classes or self.config.num_labels

    @property
    def is_masked(self) -> bool:
        """Whether the model is a masked language model."""
        return self._auto_class() is transformers.AutoModelForMaskedLM

    @property
    def takes_images(self) -> bool:
        """Whether the model is a vision-language model."""
        is_known = type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        return is_known and not self.config.is_encoder_decoder

    @property
    def commit(self) -> str | None:
        """The model's commit on the Hub, or `None` for a local folder."""
        if Path(self.base).exists():
            return None
        revision = self.options["revision"]
        file = huggingface_hub.try_to_load_from_cache(self.base, "config.json", revision=revision)
        return Path(file).parent.name if isinstance(file, str) else None

    def without_weights(self) -> IntervenableModel:
        """Build a model of any kind on the meta device, with no weights and no tokenizer."""
        auto_class = self._auto_class()
        trust = self.options["trust_remote_code"]
        with self._loading(), torch.device("meta"):
            if auto_class is None and hasattr(transformers, self.architecture):
                return IntervenableModel(getattr(transformers, self.architecture)(self.config))
            auto_class = auto_class or transformers.AutoModel
            reference = self.auto_map.get(auto_class.__name__)
            if trust and reference:
                # `from_config` knows no revision, and would run the code of the main branch.
                revision = self.options["revision"]
                remote: Any = get_class_from_dynamic_module(reference, self.base, revision=revision)
                return IntervenableModel(remote._from_config(self.config))
            return IntervenableModel(auto_class.from_config(self.config, trust_remote_code=trust))

    def with_tokenizer(self) -> IntervenableModel:
        """A language model or a classifier, with its tokenizer but no weights."""
        if self._auto_class() is None:
            raise InputError(
                f"{self.name} is a {self.architecture or self.config.model_type}, and this command "
                "takes a language model (causal, masked or encoder-decoder) or a sequence "
                "classifier. Others need the Python library."
            )
        location = self.base
        if self.adapter and Path(self.name, "tokenizer_config.json").exists():
            location = self.name
        with self._loading():
            tokenizer = transformers.AutoTokenizer.from_pretrained(location, **self.options)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # no tokenizer files were found
            raise InputError(f"{self.name} has no tokenizer. Save one beside the model.")
        if self.adapter and self.adapter.classifies and self.config.pad_token_id is None:
            self.config.pad_token_id = tokenizer.pad_token_id  # an adapter saves no config
        if self.uses_images:
            return IntervenableModel(self.without_weights().net, processor=self._processor())
        if self.image_options:
            raise InputError("--image-options needs a vision-language model and columns of images.")
        return IntervenableModel(self.without_weights().net, tokenizer=tokenizer)

    def _processor(self) -> Any:
        with self._loading():
            processor = transformers.AutoProcessor.from_pretrained(self.base, **self.options)
        settings = processor.image_processor.to_dict()
        for name, value in self.image_options.items():
            if name not in settings:
                raise InputError(f"--image-options has {name!r}. {suggest(name, settings)}")
            settings[name] = value
        processor.image_processor = type(processor.image_processor).from_dict(settings)
        return processor

    def load(
        self, unloaded: IntervenableModel, placement: Placement, dtype: str | None
    ) -> IntervenableModel:
        """The model that `with_tokenizer` gave, now with its weights."""
        dtype = dtype or ("float32" if placement.is_on_cpu else "auto")
        stored = getattr(self.config, "dtype", None) or torch.bfloat16  # the smallest likely one
        placement.require_room(unloaded.net, stored if dtype == "auto" else getattr(torch, dtype))
        options = dict(self.options)
        if self.adapter:  # the config may have been changed to fit the adapter's head
            options["config"] = self.config
        with self._loading():
            net, info = self._auto_class().from_pretrained(
                self.base,
                dtype=dtype,
                output_loading_info=True,
                **placement.loading_options(),
                **options,
            )
        missing = sorted(info["missing_keys"])
        if self.adapter:
            missing = [key for key in missing if not self.adapter.supplies(key)]
        if missing:
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise InputError(
                f"{self.name} has no weights for {missing[0]}{others}, which would be random. Use "
                "a checkpoint with a trained head."
            )
        children = {name for module in (net, net.base_model) for name, _ in module.named_children()}
        dropped = sorted({key.split(".")[0] for key in info["unexpected_keys"]} - children)
        if self.adapter:  # an adapter may replace the checkpoint's head on purpose
            net = self.adapter.applied_to(net)
        elif dropped:
            warn(
                f"{self.name} runs as a {type(net).__name__}, which does not use the checkpoint's "
                f"weights for {', '.join(dropped)}."
            )
        placement.shard(net)
        return IntervenableModel(net, tokenizer=unloaded.tokenizer, processor=unloaded.processor)

    def _pin_code(self) -> None:
        """Make every later load use one commit, and refuse code that the commit does not hold."""
        if Path(self.name).exists():
            raise InputError(
                f"{self.name} is a folder, so --revision cannot choose the code that runs. Leave "
                "--revision out to trust the folder as it is."
            )
        with self._loading():
            config, _ = transformers.PretrainedConfig.get_config_dict(
                self.name, revision=self.options["revision"]
            )
            commit = config.get("_commit_hash") or self.commit
            self.options["revision"] = commit or self.options["revision"]
            tokenizer = get_tokenizer_config(self.name, revision=self.options["revision"])
        # A class in another repository is named "owner/repository--module.Class".
        classes = str([config.get("auto_map"), tokenizer.get("auto_map")])
        others = sorted(set(re.findall(r"([\w./-]+)--", classes)) - {self.name})
        if others:
            raise InputError(
                f"{self.name} takes code from {', '.join(others)}, which --revision does not pin. "
                "Copy the model and that code into one folder, or leave --revision out to trust "
                "the latest code of both."
            )

    def _auto_class(self) -> Any:
        """The `AutoModel` class for a language model or a classifier, else `None`."""
        family = type(self.config)
        if self.uses_images:
            return transformers.AutoModelForImageTextToText
        if self.config.is_encoder_decoder:
            is_text = family in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
            if is_text and not _OTHER_TASK.search(self.architecture):
                return transformers.AutoModelForSeq2SeqLM
            return None
        if self.architecture.endswith("ForMaskedLM"):
            return transformers.AutoModelForMaskedLM
        if self.architecture.endswith("ForSequenceClassification"):
            return transformers.AutoModelForSequenceClassification
        if _OTHER_TASK.search(self.architecture):
            return None
        if "AutoModelForCausalLM" in self.auto_map:
            return transformers.AutoModelForCausalLM
        # BERT and its like have a causal class too, for which they were not trained.
        is_decoder = getattr(self.config, "is_decoder", False)
        is_encoder = family in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder
        if family in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder:
            return transformers.AutoModelForCausalLM
        return transformers.AutoModelForImageTextToText if self.takes_images else None

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        """Keep transformers quiet, and turn its loading errors into one-line messages."""
        had_bars = hf_logging.is_progress_bar_enabled()
        try:
            if self.is_quiet:
                hf_logging.disable_progress_bar()
            with hide_transformers_warnings():
                yield
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error) and not self.options["trust_remote_code"]:
                raise InputError(
                    f"{self.name} comes with code of its own. Read it, and pass "
                    "--trust-remote-code to run it."
                ) from error
            cause = str(error).strip().splitlines()[0]
            raise InputError(f"The model {self.name} cannot be loaded: {cause}") from error
        finally:
            if had_bars:
                hf_logging.enable_progress_bar()


def _is_path(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or Path(name).exists()


def _expanded(name: str) -> str:
    return str(Path(name).expanduser()) if _is_path(name) else name


@contextlib.contextmanager
def hide_transformers_warnings() -> Iterator[None]:
    """Hide the warnings of transformers, around code that checks the same things itself."""
    level = hf_logging.get_verbosity()
    hf_logging.set_verbosity_error()
    try:
        yield
    finally:
        hf_logging.set_verbosity(level)
