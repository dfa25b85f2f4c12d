"""Short vectors for the cells of feature maps, from leading eigenvectors alone.

A full eigendecomposition would cost more than everything else together.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

MOST_CELLS = 4096  # affinities grow with the square, so finer maps are pooled down to this
POWER_STEPS = 4
KRYLOV_BLOCK, KRYLOV_STEPS = 16, 9


def for_each_map(function: Callable[[Tensor], Tensor], maps: list[Tensor]) -> list[Tensor]:
    """A GPU takes maps of one shape as one batch, for fewer launches. A CPU's cache holds one better."""
    if maps[0].is_cuda and len({values.shape for values in maps}) == 1:
        return list(function(torch.cat(maps)).chunk(len(maps)))
    return [function(values) for values in maps]


def principal_components(maps: Tensor, count: int, seed: int) -> Tensor:
    """[B, h, w, C] -> [B, h, w, count], centred and with a mean square length of 1 in each image."""
    cells = functional.normalize(maps.flatten(1, 2), dim=-1)
    cells = cells - cells.mean(dim=1, keepdim=True)
    basis = _random_start(cells.mT, count, seed)
    for _ in range(POWER_STEPS):
        basis = _orthonormal(cells.mT @ (cells @ basis))
    return _standardised(cells @ basis).unflatten(1, maps.shape[1:3])


def diffusion_map(maps: Tensor, count: int, temperature: float, seed: int) -> Tensor:
    """Like `principal_components`, but cells that a chain of similar cells joins come out close."""
    maps = within_cell_limit(maps)
    affinity, scale = normalised_affinity(maps, temperature)
    basis = _random_start(affinity, count, seed)
    for _ in range(POWER_STEPS):
        basis = _orthonormal(affinity @ (affinity @ basis))
    return _standardised(affinity @ basis * scale).unflatten(1, maps.shape[1:3])


def within_cell_limit(maps: Tensor) -> Tensor:
    height, width = maps.shape[1:3]
    if height * width <= MOST_CELLS:
        return maps
    shrink = math.sqrt(MOST_CELLS / (height * width))
    size = max(1, int(height * shrink)), max(1, int(width * shrink))
    return functional.adaptive_avg_pool2d(maps.permute(0, 3, 1, 2), size).permute(0, 2, 3, 1)


def affinities(maps: Tensor, temperature: float) -> Tensor:
    """[B, h, w, C] -> [B, h * w, h * w]: exp((cosine - 1) / temperature)."""
    cells = functional.normalize(maps.flatten(1, 2), dim=-1)
    return (cells @ (cells.mT / temperature)).float().sub_(1 / temperature).exp_()


def normalised_affinity(maps: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """D^-1/2 A D^-1/2 for the graph of cells without self-loops, and D^-1/2 as [B, h * w, 1]."""
    affinity = affinities(maps, temperature)
    affinity.diagonal(dim1=1, dim2=2).zero_()
    scale = affinity.sum(dim=2, keepdim=True).clamp(min=1e-12).rsqrt()
    return affinity.mul_(scale).mul_(scale.mT), scale


def leading_eigenvectors(matrix: Tensor, count: int, seed: int) -> Tensor:
    """Symmetric [B, n, n] -> [B, n, count], largest eigenvalue first, by block Lanczos."""
    if matrix.shape[1] <= 2 * KRYLOV_BLOCK * KRYLOV_STEPS:
        return torch.linalg.eigh(matrix).eigenvectors.flip(-1)[..., :count]
    block = _random_start(matrix, KRYLOV_BLOCK, seed)
    basis, products = block[..., :0], []
    for _ in range(KRYLOV_STEPS):
        for _ in range(2):  # once leaves too much rounding error
            block = _orthonormal(block - basis @ (basis.mT @ block))
        basis = torch.cat([basis, block], dim=2)
        block = matrix @ block
        products.append(block)
    rotation = torch.linalg.eigh(basis.mT @ torch.cat(products, dim=2)).eigenvectors
    return basis @ rotation.flip(-1)[..., :count]


def load_linalg(device: torch.device) -> None:
    """Call before threads start: torch loads its CUDA solvers at first use, which two at once break."""
    _orthonormal(torch.ones(1, 1, 1, device=device))


def _random_start(matrix: Tensor, count: int, seed: int) -> Tensor:
    """The same vectors for every image, so that its place in a batch does not matter."""
    start = torch.randn(matrix.shape[1], count, generator=torch.Generator().manual_seed(seed))
    return start.to(matrix.device, non_blocking=True).repeat(len(matrix), 1, 1)


def _orthonormal(vectors: Tensor) -> Tensor:
    """By Cholesky, which a GPU does for a whole batch at once. Dependent columns shrink to nothing."""
    exact = vectors.double()
    gram = exact.mT @ exact
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += 1e-10 * diagonal.amax(dim=1, keepdim=True) + 1e-30
    upper = torch.linalg.cholesky_ex(gram, upper=True).L
    return torch.linalg.solve_triangular(upper, exact, upper=True, left=False).float()


def _standardised(cells: Tensor) -> Tensor:
    cells = cells - cells.mean(dim=1, keepdim=True)
    return cells / cells.square().sum(dim=2, keepdim=True).mean(dim=1, keepdim=True).sqrt().clamp(min=1e-8)
