# OpenEvolve against `vpo serve` on its default address. docs/guides/search.md has the commands.
language: python
diff_based_evolution: false
llm:
  api_base: http://127.0.0.1:8000/v1
  api_key: none
  primary_model: policy
  max_tokens: 192
  timeout: 1800
  retries: 0
prompt:
  system_message: >-
    Improve the Python function pack(). It returns 26 triples (x, y, radius): circles in the unit square that do not
    overlap. Make the sum of the radii as large as you can.
evaluator:
  cascade_evaluation: false
