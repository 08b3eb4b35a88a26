"""A Hugging Face sequence classifier as a source of rewards. Only `Classifier` needs torch."""

import dataclasses
import functools
import json
import logging
from pathlib import Path

from vpo_jax.errors import UserError, import_extra
from vpo_jax.tasks.base import NoVerdictError
from vpo_jax.types import Json, Message

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Head:
    """What a model's config.json says about its outputs."""

    model: str  # a hub id or a folder
    labels: tuple[str, ...]
    exclusive: bool  # classes that share one softmax; otherwise each output has its own sigmoid
    attribute: str  # of the model's output

    @classmethod
    def read(cls, model: str, *, trust_remote_code: bool) -> "Head":
        config = _read_config(model)
        if "AutoModelForSequenceClassification" in config.get("auto_map", {}):
            if not trust_remote_code:
                raise UserError(
                    f"{model} runs code of its own. If you trust it, add the option trust_remote_code=true."
                )
        elif not any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
            raise UserError(f"{model} is not a sequence classifier. Name a model that has a trained classifier head.")
        if "num_objectives" in config:  # ArmoRM: its logits are only a gated sum of these.
            return cls(model, tuple(map(str, range(config["num_objectives"]))), False, "rewards")
        names = config.get("id2label") or {i: f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
        labels = tuple(str(names[key]) for key in sorted(names, key=int))
        exclusive = len(labels) > 1 and config.get("problem_type") in (None, "single_label_classification")
        return cls(model, labels, exclusive, "logits")


class Classifier:
    """A loaded model."""

    def __init__(self, head: Head, *, device: str, trust_remote_code: bool) -> None:
        self._torch = import_extra("torch", "preference")
        import transformers

        transformers.logging.disable_progress_bar()
        self._head, self._warned = head, False
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                head.model, trust_remote_code=trust_remote_code
            )
            model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
                head.model, trust_remote_code=trust_remote_code, output_loading_info=True
            )
            self._model = model.to(device).eval()
        except (OSError, ValueError, RuntimeError, AssertionError) as error:  # torch asserts that it has CUDA.
            raise UserError(f"Cannot load {head.model} on {device!r}: {error}") from error
        if missing := sorted(report["missing_keys"]):
            raise UserError(
                f"{head.model} lacks the weights {', '.join(missing[:3])}. Name a fully trained classifier."
            )
        stated = self._tokenizer.model_max_length
        self._limit = min(stated, getattr(model.config, "max_position_embeddings", stated))

    def score(self, messages: list[Message], answer: str, *, truncate: bool) -> list[float]:
        """One number in [0, 1] for each label."""
        answer = answer.encode(errors="replace").decode()  # Tokenizers fail on lone surrogates.
        encode = functools.partial(self._tokenizer, return_tensors="pt")
        if self._tokenizer.chat_template:
            chat = [*messages, {"role": "assistant", "content": answer}]
            text = self._tokenizer.apply_chat_template(chat, tokenize=False)
            encode = functools.partial(encode, text, add_special_tokens=False)
        else:
            encode = functools.partial(encode, "\n\n".join(message["content"] for message in messages), answer)
        inputs = encode(verbose=False)
        if (length := inputs["input_ids"].shape[1]) > self._limit:
            problem = f"A prompt and its answer have {length} tokens, and {self._head.model} takes {self._limit}"
            if not truncate:
                raise NoVerdictError(f"{problem}. Shorten them, or add the option truncate=true.")
            if not self._warned:
                _log.warning("%s. Such texts are cut, because of truncate=true.", problem)
            inputs, self._warned = encode(truncation=True, max_length=self._limit), True
        with self._torch.inference_mode():
            outputs = getattr(self._model(**inputs.to(self._model.device)), self._head.attribute)[0].float()
        return [float(x) for x in (outputs.softmax(-1) if self._head.exclusive else outputs.sigmoid())]


def _read_config(model: str) -> Json:
    from huggingface_hub import hf_hub_download

    try:
        path = Path(model, "config.json") if Path(model).is_dir() else Path(hf_hub_download(model, "config.json"))
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the config.json of {model} ({error}). Name a hub id or a folder.") from error
