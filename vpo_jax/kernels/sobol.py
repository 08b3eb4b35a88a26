"""Scrambled Sobol points: each is uniform on the cube, and together they cover it more evenly than random ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

# Joe and Kuo's (2008) primitive polynomials and first direction numbers, for dimensions 2 to 16.
_POLYNOMIALS = {
    0b11: (1,),
    0b111: (1, 3),
    0b1011: (1, 3, 1),
    0b1101: (1, 1, 1),
    0b10011: (1, 1, 3, 3),
    0b11001: (1, 3, 5, 13),
    0b100101: (1, 1, 5, 5, 17),
    0b101001: (1, 1, 5, 5, 5),
    0b101111: (1, 1, 7, 11, 19),
    0b110111: (1, 1, 5, 1, 1),
    0b111011: (1, 1, 1, 3, 11),
    0b111101: (1, 3, 5, 5, 31),
    0b1000011: (1, 3, 3, 9, 7, 49),
    0b1011011: (1, 1, 1, 15, 21, 21),
    0b1100001: (1, 3, 1, 13, 27, 49),
}
_TABLE_DIMS = len(_POLYNOMIALS) + 1
_BITS = 23  # float32 holds the midpoints of this many binary digits exactly


@functools.partial(jax.jit, static_argnames="shape")
def sobol_uniform(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Points inside (0, 1), `[..., K, D]`, with an independent scramble for each set of K.

    The scramble is Matoušek's (1998): a random triangular matrix on the binary digits, then a random shift.
    """
    *batch, count, dims = shape
    depth = (count - 1).bit_length()
    points = _points(count, dims, depth)
    noise = jax.random.bits(key, (*batch, 1, dims, depth + 1), jnp.uint32) >> (32 - _BITS)
    scrambled = jnp.broadcast_to(noise[..., depth], shape)
    for digit in range(depth):
        column = (noise[..., digit] | (1 << (_BITS - 1))) >> digit
        scrambled ^= column * ((points >> (depth - 1 - digit)) & 1)
    return (scrambled.astype(jnp.float32) + 0.5) / (1 << _BITS)


def _points(count: int, dims: int, depth: int) -> np.ndarray:
    """The first `count` Sobol points times 2^depth, `[count, dims]`.

    Past the table's end its dimensions return with the points in another order, which keeps them uncorrelated.
    """
    directions = np.array([[1] * depth, *(_directions(*entry, depth) for entry in _POLYNOMIALS.items())], np.uint32)
    index = np.arange(count, dtype=np.uint32)[:, None]
    points = np.zeros((count, _TABLE_DIMS), np.uint32)
    for digit in range(depth):
        points ^= ((index >> digit) & 1) * (directions[:, digit] << (depth - 1 - digit))
    repeats = [np.random.default_rng(start).permutation(points) for start in range(_TABLE_DIMS, dims, _TABLE_DIMS)]
    return np.concatenate([points, *repeats], axis=1)[:, :dims]


def _directions(polynomial: int, first: tuple[int, ...], depth: int) -> list[int]:
    numbers, degree = list(first), len(first)
    while len(numbers) < depth:
        number = numbers[-degree]
        for back in range(1, degree + 1):
            if (polynomial >> (degree - back)) & 1:
                number ^= numbers[-back] << back
        numbers.append(number)
    return numbers[:depth]
