"""The evaluator that OpenEvolve is given, copied into its folder.

It runs no program. The search has scored each one already, in the task's sandbox, and left what may be known of it.
"""

import hashlib
import json
from pathlib import Path


def note_name(program: bytes) -> str:
    return f"{hashlib.sha256(program).hexdigest()}.json"


def evaluate(program_path: str) -> object:
    from openevolve.evaluation_result import EvaluationResult

    note = json.loads(Path(__file__).with_name(note_name(Path(program_path).read_bytes())).read_text())
    return EvaluationResult(
        {"combined_score": note["score"]}, {"feedback": note["feedback"]} if note["feedback"] else {}
    )
