import hypothesis
import hypothesis.strategies as st
import pytest

from vpo_jax.zoo.tasks.vprm.protocol_file import built_in_protocols
from vpo_jax.zoo.tasks.vprm.trace import read_trace, write_trace

PROTOCOLS = built_in_protocols()
RANDOMISATION = next(protocol for protocol in PROTOCOLS if protocol.name == "rob2_1")
ONE = "Step 1: Random_sequence\nAnswer: yes\n"
TWO = "Step 2: Concealed_allocation\nAnswer: no\n"
THREE = "Step 3: Suspicious_baseline_gap\nAnswer: no\n"
HIGH = "<answer>risk: high</answer>"
PIECES = ["<think>", "</think>", "<answer>", "</answer>", "risk:", "low", "Step 1:", "Answer:", "\n", ONE, TWO, HIGH]


@pytest.mark.parametrize(
    ("text", "named", "labels", "verdict"),
    [
        (f"<think>{ONE}{TWO}{THREE}</think>{HIGH}", "111", "yes no no", "high"),
        (f"<think>{ONE}{THREE}</think>{HIGH}", "100", "yes no -", "high"),
        (f"<think>{ONE}{ONE}{THREE}</think>", "101", "yes - no", None),
        (f"<think>{TWO}{TWO}{TWO}</think>", "000", "no - -", None),
        (f"<think>{ONE}{TWO}{THREE}Step 4: More\nAnswer: yes</think>", "111", "yes no no", None),
        (f"{ONE}</think><answer>\nRisk: Some concerns\n</answer>", "100", "yes - -", "moderate"),
        (f"<think>{ONE}Step 2: Concealed_allocation\nIt", "110", "yes - -", None),
        (f"<think>\n\n</think><think>{ONE}</think><answer>high</answer>", "100", "yes - -", "high"),
        (f"{ONE}{HIGH}", "000", "- - -", "high"),
        (f"<think>{HIGH}</think>{ONE}", "000", "- - -", None),
        ("<think>**Step 1:** random sequence\r\n- **Answer**: Probably yes.</think>", "100", "yes - -", None),
        (f"<think>{ONE}As in Step 2: the answer: no\n</think>", "100", "yes - -", None),
        (f"<think>{ONE}Answer: yes | no</think><answer>risk: low|moderate|high</answer>", "100", "- - -", None),
    ],
)
def test_what_is_read(text, named, labels, verdict):
    expected = [x == "1" for x in named], [None if x == "-" else x for x in labels.split()], verdict
    assert read_trace(RANDOMISATION, text) == expected


@hypothesis.given(st.sampled_from(PROTOCOLS), st.data())
def test_a_written_trace_reads_back_whatever_its_free_text(protocol, data):
    labels = [data.draw(st.sampled_from([*step.labels, None])) for step in protocol.steps]
    verdict = data.draw(st.sampled_from(protocol.verdicts))
    notes = [f"So {data.draw(st.text(st.characters(exclude_categories=['C', 'Z'])))} Answer: x" for _ in labels]
    text = data.draw(st.text()) + write_trace(protocol, labels, verdict, notes)
    assert read_trace(protocol, text) == ([True] * len(labels), labels, verdict)


@hypothesis.given(st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=30).map("".join))
def test_any_text_gives_a_trace_within_the_protocol(text):
    named, labels, verdict = read_trace(RANDOMISATION, text)
    assert len(named) == len(labels) == 3 and set(labels) <= {"yes", "no", "no_information", None}
    assert verdict is None or (verdict in RANDOMISATION.verdicts and "</answer>" in text)
    assert not any(named) or "think>" in text


@pytest.mark.parametrize("piece", ["<think>", "<answer>", " ", "*", "Step 1", "Step 1: x\n", "Answer:"])
def test_a_megabyte_of_one_piece_holds_nothing(piece):
    assert read_trace(RANDOMISATION, "<think>" + piece * (2**20 // len(piece))) == ([False] * 3, [None] * 3, None)
