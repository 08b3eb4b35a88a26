"""The mixture of experts, against transformers' blocks and against every expert applied to every token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import assert_trees_close
from vpo_jax.model import experts
from vpo_jax.model.experts import Experts, Shared, mixture_of_experts
from vpo_jax.model.mesh import make_mesh

COUNT, ACTIVE, WIDTH, EXPERT_WIDTH = 6, 2, 16, 10
COLLECTIVES = "all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter"
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32) * 0.4


X, COTANGENT = 2 * normal(4, 9, WIDTH), normal(4, 9, WIDTH)
ROUTER = normal(COUNT, WIDTH)
EXPERTS = Experts(*normal(2, COUNT, EXPERT_WIDTH, WIDTH), normal(COUNT, WIDTH, EXPERT_WIDTH))


def routed(x, router, weights, mesh="fsdp=1", normalize=True, **others):
    return mixture_of_experts(make_mesh(mesh), x, router, weights, active=ACTIVE, normalize=normalize, **others)


def dense(x, router, weights):
    odds = jax.nn.softmax(x @ router.T)
    shares = jnp.where(odds >= jax.lax.top_k(odds, ACTIVE)[0][..., -1:], odds, 0)
    gate, up = (jnp.einsum("btd,efd->btef", x, weight) for weight in weights[:2])
    return jnp.einsum("bte,btef,edf->btd", shares / shares.sum(-1, keepdims=True), jax.nn.silu(gate) * up, weights.down)


def with_gradient(function):
    def results(*inputs):
        with jax.default_matmul_precision("highest"):
            y, pullback = jax.vjp(function, *inputs)
            return y, pullback(COTANGENT)

    return jax.jit(results)


expected = with_gradient(dense)


@pytest.mark.parametrize(
    ("mesh", "tiling"),
    [("fsdp=1", None), ("fsdp=2,tp=2", None), ("fsdp=4", None), ("fsdp=1,tp=4", None), ("fsdp=2", (3, 5))],
)
def test_it_equals_the_dense_sum_on_any_mesh_and_drops_no_token_when_all_choose_alike(monkeypatch, mesh, tiling):
    """4 divides neither the experts nor their width. The last tiling is an accelerator's, in decoding."""
    if tiling:
        monkeypatch.setattr(experts, "_tiling", lambda *_: experts._Tiling(*tiling))
    actual = with_gradient(lambda *inputs: routed(*inputs, mesh)[0])
    for x in (X, X[:1, :1] + X / 100):
        assert_trees_close(actual(x, ROUTER, EXPERTS), expected(x, ROUTER, EXPERTS))


@pytest.mark.parametrize("family", ["Qwen3Moe", "Qwen3_5Moe"])
def test_values_and_gradients_equal_those_of_transformers(family):
    torch = pytest.importorskip("torch")
    from transformers import Qwen3_5MoeTextConfig, Qwen3MoeConfig
    from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeSparseMoeBlock
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    sizes = {"hidden_size": WIDTH, "moe_intermediate_size": EXPERT_WIDTH, "num_experts": COUNT}
    sizes |= {"num_experts_per_tok": ACTIVE, "experts_implementation": "eager"}
    if has_shared := family == "Qwen3_5Moe":
        block = Qwen3_5MoeSparseMoeBlock(Qwen3_5MoeTextConfig(**sizes, shared_expert_intermediate_size=7))
    else:
        block = Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(**sizes, norm_topk_prob=False))
    params = {name: normal(*weight.shape) for name, weight in block.named_parameters()}
    block.load_state_dict({name: torch.tensor(weight) for name, weight in params.items()})
    y = block(x := torch.tensor(X, requires_grad=True))
    y.backward(torch.tensor(COTANGENT))

    def ours(x, params):
        shared = None
        if has_shared:
            gate, up, down = (params[f"shared_expert.{name}_proj.weight"].T for name in ("gate", "up", "down"))
            shared = Shared(lambda x: (jax.nn.silu(x @ gate) * (x @ up)) @ down, params["shared_expert_gate.weight"])
        weights = Experts(*jnp.split(params["experts.gate_up_proj"], 2, axis=1), params["experts.down_proj"])
        return routed(x, params["gate.weight"], weights, normalize=has_shared, shared=shared)[0]

    gradients = {name: weight.grad.numpy() for name, weight in block.named_parameters()}
    assert_trees_close(with_gradient(ours)(X, params), (y.detach().numpy(), (x.grad.numpy(), gradients)))


def test_checksums_tell_sets_of_experts_apart_and_a_nan_stays_in_its_token():
    run = jax.jit(routed)
    y, routes = run(X, ROUTER, EXPERTS)
    sets = np.sort(np.argsort(X @ ROUTER.T)[..., -ACTIVE:]).reshape(-1, ACTIVE)
    routes = np.ravel(routes)
    assert routes.all() and ((routes[:, None] == routes) == (sets[:, None] == sets).all(-1)).all()
    spoilt = X.copy()
    spoilt[0, 0], spoilt[-1, -1] = np.nan, np.nan
    np.testing.assert_array_equal(run(spoilt, ROUTER, EXPERTS)[0].reshape(-1, WIDTH)[1:-1], y.reshape(-1, WIDTH)[1:-1])


def test_products_follow_the_active_experts_and_frozen_ones_get_no_gradient(monkeypatch):
    """Counts the rows that the loops really multiply."""
    rows, read = [], experts._Tile.read

    def counted(tile, *arrays):
        jax.debug.callback(lambda tokens: rows.append(tokens.size), tile.tokens)
        return read(tile, *arrays)

    x, router, weights = normal(1, 512, 8), normal(32, 8), Experts(*normal(3, 32, 8, 8))
    total = lambda x, weights: routed(x, router, weights)[0].sum()  # noqa: E731
    products = [jax.jit(jax.grad(total, by)).lower(x, weights).compile().as_text().count(" dot(") for by in (0, (0, 1))]
    assert products[1] - products[0] == 3
    monkeypatch.setattr(experts._Tile, "read", counted)
    jax.block_until_ready(jax.jit(jax.value_and_grad(total, (0, 1)))(x, weights))
    jax.effects_barrier()
    assert 1 <= sum(rows) / (2 * 512 * ACTIVE) < 1.4


def test_on_a_mesh_no_experts_weights_move():
    split = functools.partial(jax.sharding.NamedSharding, make_mesh("fsdp=2,tp=2"))
    axes = Experts(jax.P("fsdp", "tp"), jax.P("fsdp", "tp"), jax.P("fsdp", None, "tp"))
    weights = jax.device_put(EXPERTS, jax.tree.map(split, axes))
    program = with_gradient(lambda *inputs: routed(*inputs, "fsdp=2,tp=2")[0]).lower(X, ROUTER, weights).compile()
    lines = [line for line in program.as_text().splitlines() if any(f" {x}(" in line for x in COLLECTIVES)]
    assert lines and not any(shape in line for line in lines for shape in (",5,16]", ",16,5]", ",10,16]", ",16,10]"))
    assert jax.tree.leaves(program.output_shardings)[-1].is_equivalent_to(split(axes.down), 3)
