"""A Hugging Face sequence classifier as a source of rewards. Only `Classifier` needs torch."""

import dataclasses
import functools
import json
import logging
import os
from pathlib import Path
from typing import Literal

from vpo_jax.data.hub import access_problem
from vpo_jax.errors import NoVerdictError, UserError, check_choice, import_extra
from vpo_jax.types import Json, Message, Tree

_log = logging.getLogger(__name__)
_ARMORM = "LlamaForRewardModelWithGating"
_ARMORM_HEADS = (
    *(f"helpsteer-{name}" for name in ("helpfulness", "correctness", "coherence", "complexity", "verbosity")),
    *("ultrafeedback-overall_score", "ultrafeedback-instruction_following"),
    *(f"ultrafeedback-{name}" for name in ("truthfulness", "honesty", "helpfulness")),
    *("beavertails-is_safe", "prometheus-score", "argilla-overall_quality", "argilla-judge_lm"),
    *(f"code-{name}" for name in ("complexity", "style", "explanation", "instruction-following", "readability")),
)
# Where launchers put a process's GPU, or its number on its machine.
_LOCAL_RANKS = ("JAX_LOCAL_DEVICE_IDS", "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


@dataclasses.dataclass(frozen=True)
class Head:
    """What a model's config.json says about its outputs."""

    model: str  # a hub id or a folder
    labels: tuple[str, ...]
    squash: Literal["softmax", "sigmoid", "clip"]  # Heads that were fitted to ratings from 0 to 1 are only clipped.
    attribute: str = "logits"  # of the model's output
    is_armorm: bool = False

    @classmethod
    def read(cls, model: str, *, trust_remote_code: bool) -> "Head":
        config = _read_config(model)
        if config.get("architectures") == [_ARMORM] and "num_quantiles" not in config:  # QRM has the same class name.
            count = config.get("num_objectives", len(_ARMORM_HEADS))
            labels = _ARMORM_HEADS if count == len(_ARMORM_HEADS) else tuple(map(str, range(count)))
            return cls(model, labels, "clip", is_armorm=True)
        if "AutoModelForSequenceClassification" in config.get("auto_map", {}):
            if not trust_remote_code:
                raise UserError(
                    f"{model} runs code of its own. If you trust it, add the option trust_remote_code=true."
                )
        elif not any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
            raise UserError(f"{model} is not a sequence classifier. Name a model that has a trained classifier head.")
        if "num_objectives" in config:  # Built like ArmoRM, whose logits are only a gated sum of these.
            return cls(model, tuple(map(str, range(config["num_objectives"]))), "clip", "rewards")
        names = config.get("id2label") or {i: f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
        labels = tuple(str(names[key]) for key in sorted(names, key=int))
        exclusive = len(labels) > 1 and config.get("problem_type") in (None, "single_label_classification")
        return cls(model, labels, "softmax" if exclusive else "sigmoid")

    def find(self, label: str) -> int:
        """The place of an output. Those that are clipped also go by their numbers."""
        if self.squash == "clip" and label in map(str, range(len(self.labels))):
            return int(label)
        check_choice(f"output of {self.model}:", label, self.labels)
        return self.labels.index(label)


class Classifier:
    """A loaded model."""

    def __init__(self, head: Head, *, device: str, trust_remote_code: bool) -> None:
        self._torch = import_extra("torch", "preference")
        import transformers

        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()  # It would list the weights that are not needed.
        self._head, self._warned = head, False
        device = own_device(device, self._torch.cuda.device_count())
        kind, options = transformers.AutoModelForSequenceClassification, dict[str, object]()
        if head.is_armorm:
            # Its own code needs transformers 4. Without the gate, it is a Llama classifier with a renamed last layer.
            kind, trust_remote_code = transformers.LlamaForSequenceClassification, False
            options = {"num_labels": len(head.labels), "key_mapping": {"^regression_layer": "score"}}
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                head.model, trust_remote_code=trust_remote_code
            )
            model, report = kind.from_pretrained(
                head.model, trust_remote_code=trust_remote_code, output_loading_info=True, **options
            )
            self._model = model.to(device).eval()
        except (OSError, ValueError, RuntimeError, AssertionError) as error:  # torch asserts that it has CUDA.
            problem = access_problem(head.model, error) or f"Cannot load {head.model} on {device!r}: {error}"
            raise UserError(problem) from error
        if missing := sorted(report["missing_keys"]):
            raise UserError(
                f"{head.model} lacks the weights {', '.join(missing[:3])}. Name a fully trained classifier."
            )
        stated = self._tokenizer.model_max_length
        self._limit = min(stated, getattr(model.config, "max_position_embeddings", stated))

    def score(self, messages: list[Message], answer: str, *, truncate: bool) -> list[float]:
        """One number in [0, 1] for each label."""
        answer = answer.encode(errors="replace").decode()  # Tokenizers fail on lone surrogates.
        inputs = self._encode(messages, answer)
        if (length := inputs["input_ids"].shape[1]) > self._limit:
            problem = f"A prompt and its answer have {length} tokens, and {self._head.model} takes {self._limit}"
            if not truncate:  # The answer is at fault, unless the prompt leaves no room for any.
                has_room = self._encode(messages, "a")["input_ids"].shape[1] <= self._limit
                advice = f"{problem}. Shorten them, or add the option truncate=true."
                raise ValueError(advice) if has_room else NoVerdictError(advice)
            if not self._warned:
                _log.warning("%s. Such texts are cut, because of truncate=true.", problem)
            inputs, self._warned = self._encode(messages, answer, truncation=True, max_length=self._limit), True
        with self._torch.inference_mode():
            outputs = getattr(self._model(**inputs.to(self._model.device)), self._head.attribute)[0].float()
        squashed = {"softmax": outputs.softmax(-1), "sigmoid": outputs.sigmoid(), "clip": outputs.clamp(0, 1)}
        return list(map(float, squashed[self._head.squash]))

    def _encode(self, messages: list[Message], answer: str, **options: object) -> Tree:
        encode = functools.partial(self._tokenizer, return_tensors="pt", verbose=False, **options)
        if not self._tokenizer.chat_template:
            return encode("\n\n".join(message["content"] for message in messages), answer)
        chat = [*messages, {"role": "assistant", "content": answer}]
        return encode(self._tokenizer.apply_chat_template(chat, tokenize=False), add_special_tokens=False)


def own_device(device: str, gpus: int) -> str:
    """A bare "cuda" is the GPU of this process, where a machine runs one process for each."""
    rank = next((os.environ[name] for name in _LOCAL_RANKS if os.environ.get(name)), "0")
    return f"cuda:{int(rank.partition(',')[0]) % gpus}" if device == "cuda" and gpus else device


def _read_config(model: str) -> Json:
    from huggingface_hub import hf_hub_download

    try:
        path = Path(model, "config.json") if Path(model).is_dir() else Path(hf_hub_download(model, "config.json"))
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError) as error:
        problem = f"Cannot read the config.json of {model} ({error}). Name a hub id or a folder."
        raise UserError(access_problem(model, error) or problem) from error
