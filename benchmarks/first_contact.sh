#!/usr/bin/env bash
# What to run first on a GPU, most telling first, within 9 minutes and without a network: benchmarks/first_contact.sh OUT
# Each stage leaves OUT/NAME.out and OUT/NAME.log, and a line in OUT/summary.txt. Without a GPU it is a small rehearsal.
set -uo pipefail
out=$(mkdir -p "${1:?Name a folder for the results.}" && cd "$1" && pwd) || exit 2
if [ -n "$(ls -A "$out")" ]; then
  echo "$out is not empty. Name another folder." >&2
  exit 2
fi
cd "$(dirname "$0")/.." || exit 2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1
python=${PYTHON:-python3} failed=0

# A stage gets its own seconds, or what is left of the whole. One that fails does not stop the rest.
stage() {
  local name=$1 limit=$(($2 < 530 - SECONDS ? $2 : 530 - SECONDS)) started=$SECONDS status=124
  shift 2
  if [ "$limit" -gt 0 ]; then
    timeout --kill-after=5 "$limit" "$python" "$@" >"$out/$name.out" 2>"$out/$name.log"
    status=$?
  fi
  [ "$status" = 0 ] || failed=1
  echo "$name: status $status after $((SECONDS - started)) s $(tail -qn2 "$out/$name.out" | tr -d '\n')" | tee -a "$out/summary.txt"
}

if [ "${JAX_PLATFORMS:-}" != cpu ] && nvidia-smi >"$out/machine.txt" 2>&1; then
  model=benchmarks/models/qwen3-1.7b rows=64,256 sizes=(--prompts=16 --prompt_tokens=1024 --new_tokens=256)
else
  model=benchmarks/models/speck rows=8 sizes=(--prompts=1 --prompt_tokens=16 --new_tokens=8)
fi
shared=(--model="$model" --dtype=bfloat16)
step=(benchmarks/step.py "${shared[@]}" "${sizes[@]}" --random_weights --steps=2 --workers=1 --mesh=fsdp=1)

stage check 200 -m vpo_jax check "${shared[@]}" "${sizes[@]}" --mesh=fsdp=1
stage step 120 "${step[@]}" --profile="$out/profile"
stage decode 120 benchmarks/decode.py "${shared[@]}" --rows="$rows" "${sizes[2]}"
stage learning 180 benchmarks/learns.py --out="$scratch/maze"
stage quantized 150 "${step[@]}" --lora_rank=16 --quantize=nf4
stage ahead 120 "${step[@]}" --staleness=1 --verifier_seconds=0.02
exit "$failed"
