"""The combinatorial designs behind exact frames. Each function returns None for a size it cannot build."""

import itertools
import math

import numpy as np

from hwbed.core.arrays import Floats, Mask


def _prime_power(number: int) -> tuple[int, int] | None:
    if number < 2:
        return None
    prime = next((p for p in range(2, math.isqrt(number) + 1) if number % p == 0), number)
    degree = round(math.log(number, prime))
    return (prime, degree) if prime**degree == number else None


def _powers(prime: int, degree: int) -> list[int]:
    """Return the powers of a generator of GF(prime^degree). An element's digits are its coefficients."""
    one = [1] + [0] * (degree - 1)
    for rule in itertools.product(range(prime), repeat=degree):  # x^degree, in lower powers of x
        if not rule[0]:
            continue
        powers = [one]
        while True:
            *lower, top = powers[-1]
            following = [(digit + top * r) % prime for digit, r in zip([0, *lower], rule, strict=True)]
            if following == one:
                break
            powers.append(following)
        if len(powers) == prime**degree - 1:
            return [sum(digit * prime**place for place, digit in enumerate(power)) for power in powers]
    raise AssertionError("every finite field has a primitive polynomial")


def conference(order: int) -> Floats | None:
    """Return Paley's C, with CCᵀ = (order − 1)I: symmetric if order is 2 modulo 4, and skew otherwise."""
    if order % 2 or (field := _prime_power(order - 1)) is None:
        return None
    prime, degree = field
    elements, powers = np.arange(order - 1), _powers(prime, degree)
    character = np.zeros(order - 1)
    character[powers[::2]], character[powers[1::2]] = 1, -1
    places = [prime**place for place in range(degree)]
    differences = sum((elements[:, None] // place - elements // place) % prime * place for place in places)
    matrix = np.zeros((order, order))
    matrix[0, 1:], matrix[1:, 0] = 1, 1 if order % 4 == 2 else -1
    matrix[1:, 1:] = character[differences]
    return matrix


def hadamard(order: int) -> Floats | None:
    """Return a matrix of ±1 with orthogonal rows, by Sylvester's doubling and Paley's two constructions."""
    double = np.array([[1.0, 1], [1, -1]])
    if order in (1, 2):
        return double[:order, :order]
    if order % 4:
        return None
    if (half := hadamard(order // 2)) is not None:
        return np.asarray(np.kron(double, half), dtype=float)
    if (skew := conference(order)) is not None:
        return skew + np.eye(order)
    if order % 8 == 4 and (symmetric := conference(order // 2)) is not None:
        return np.asarray(np.kron(symmetric, double) + np.kron(np.eye(order // 2), [[1, -1], [-1, -1]]))
    return None


def _triples(points: int) -> list[tuple[int, ...]]:
    """Return a Steiner triple system: Bose's on 3 points modulo 6, and Skolem's on 1 modulo 6."""
    size, bose = points // 3, points % 6 == 3
    half = (size + 1) // 2

    def at(x: int, level: int) -> int:
        return x + size * (level % 3)

    def product(x: int, y: int) -> int:  # a commutative quasigroup
        total = (x + y) % size
        return total // 2 + half * (total % 2)

    blocks: list[tuple[int, ...]] = [(at(x, 0), at(x, 1), at(x, 2)) for x in range(size if bose else half)]
    for level in range(3):
        pairs = itertools.combinations(range(size), 2)
        blocks += [(at(x, level), at(y, level), at(product(x, y), level + 1)) for x, y in pairs]
        if not bose:
            blocks += [(points - 1, at(x + half, level), at(x, level + 1)) for x in range(half)]
    return blocks


def steiner_system(block_size: int, points: int) -> Mask | None:
    """Return the incidence [blocks, points] of pairs or triples that hold each pair of points once."""
    if block_size == 2:
        blocks: list[tuple[int, ...]] = list(itertools.combinations(range(points), 2))
    elif block_size == 3 and points % 6 in (1, 3):
        blocks = _triples(points)
    else:
        return None
    incidence = np.zeros((len(blocks), points), dtype=bool)
    np.put_along_axis(incidence, np.array(blocks), True, axis=1)
    return incidence
