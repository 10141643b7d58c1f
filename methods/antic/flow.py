"""A pseudo-spectral solver for forced two-dimensional flow, periodic on [0, 2π)².

ω_t + u·∇ω = ν∇²ω − αω − F k cos(ky), with ∇²ψ = −ω and u = (ψ_y, −ψ_x). The last term is the curl of
Kolmogorov's force, (F sin ky, 0). Steps are integrating-factor RK4 in float64, with 2/3 dealiasing.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from hwbed.core.arguments import require_count, require_number
from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.methods.antic.snapshots import checked_copy
from hwbed.methods.shared.torch_setup import usable_device

_COURANT = 1.5  # A step times the fastest advective frequency. RK4 is stable up to 2.83.
_MOST_STEPS_A_FRAME = 10**6


class KolmogorovFlow:
    """The equation on `size`² points. Arrays are [y, x]. `force` is F: a number, or a function of time."""

    def __init__(
        self,
        size: int = 128,
        *,
        viscosity: float = 0.01,
        force: float | Callable[[float], float] = 1.0,
        wavenumber: int = 4,
        drag: float = 0.0,
        max_step: float = 0.005,
        device: torch.device | str | None = None,
    ) -> None:
        require_count("wavenumber", wavenumber)
        require_count("size", size, least=3 * wavenumber + 1)
        require_number("max_step", max_step)
        require_number("viscosity", viscosity, zero=True)
        require_number("drag", drag, zero=True)
        if not callable(force):
            require_number("force", force, zero=True)
        self.size, self._force, self._max_step = size, force, max_step
        self._device = usable_device(device)
        whole = torch.arange(size, dtype=torch.float64, device=self._device)
        ky, kx = ((whole + size // 2) % size - size // 2)[:, None], whole[: size // 2 + 1]
        self._squares = kx**2 + ky**2
        self._resolved = (3 * kx < size) & (3 * ky.abs() < size)
        self._decay = viscosity * self._squares + drag
        inverse = torch.where(self._squares > 0, 1 / self._squares, 0)
        # These take ω to u, v, ω_x and ω_y.
        factors = (ky * inverse, -kx * inverse, kx, ky)
        self._operators = 1j * torch.stack([factor.expand_as(inverse) for factor in factors])
        curl = -wavenumber * torch.cos(wavenumber * whole * (2 * math.pi / size))
        self._curl: Tensor = torch.fft.rfft2(curl[:, None].expand(size, size))

    def random_vorticity(self, rng: np.random.Generator, *, speed: float = 5.0, peak: float = 4.0) -> Floats:
        """Return a field whose energy peaks near the wavenumber `peak`, and whose top speed is `speed`."""
        require_number("speed", speed, zero=True)
        require_number("peak", peak)
        relative = self._squares / peak**2
        spectrum = self._spectrum(rng.standard_normal((self.size,) * 2)) * relative**1.25 * (-relative).exp()
        u, v = self._on_grid(self._operators[:2] * spectrum)
        return (self._on_grid(spectrum) * speed / torch.hypot(u, v).max()).cpu().numpy()

    def snapshots(self, vorticity: ArrayLike, frames: int, interval: float) -> Iterator[tuple[float, Floats]]:
        """Yield the time and ω, from the dealiased `vorticity` at time 0. A fast flow gets shorter steps."""
        require_count("frames", frames)
        require_number("interval", interval)
        return self._snapshots(self._spectrum(vorticity), frames, interval)

    def _snapshots(self, spectrum: Tensor, frames: int, interval: float) -> Iterator[tuple[float, Floats]]:
        for frame in range(frames):
            left = interval if frame else 0.0
            while left > 0:
                time = frame * interval - left
                slope, fastest = self._tendency(spectrum, time)
                speed = float(fastest)
                steps = left * max(1 / self._max_step, speed * self.size / 3 / _COURANT)
                if not (math.isfinite(speed) and steps < _MOST_STEPS_A_FRAME):
                    raise InputError(f"at time {time:g} the flow is too fast to follow. Lower the force.")
                step = left / math.ceil(steps * (1 - 1e-9))
                spectrum, left = self._step(spectrum, slope, time, step), left - step
            yield frame * interval, self._on_grid(spectrum).cpu().numpy()

    def _spectrum(self, vorticity: ArrayLike) -> Tensor:
        values = checked_copy(vorticity)
        if values.shape != (self.size, self.size):
            raise InputError(f"the vorticity must be {self.size} by {self.size}; got {values.shape}.")
        spectrum: Tensor = torch.fft.rfft2(torch.from_numpy(values).to(self._device)) * self._resolved
        return spectrum

    def _on_grid(self, spectrum: Tensor) -> Tensor:
        values: Tensor = torch.fft.irfft2(spectrum, s=(self.size, self.size))
        return values

    def _tendency(self, spectrum: Tensor, time: float) -> tuple[Tensor, Tensor]:
        """Return the spectrum of advection and force, and the largest |u| + |v|."""
        u, v, along_x, along_y = self._on_grid(self._operators * spectrum)
        advection = torch.fft.rfft2(u * along_x + v * along_y) * self._resolved
        force = self._force(time) if callable(self._force) else self._force
        return force * self._curl - advection, (u.abs() + v.abs()).max()

    def _step(self, spectrum: Tensor, first: Tensor, time: float, step: float) -> Tensor:
        half = torch.exp(-self._decay * step / 2)
        second = self._tendency(half * (spectrum + step / 2 * first), time + step / 2)[0]
        third = self._tendency(half * spectrum + step / 2 * second, time + step / 2)[0]
        fourth = self._tendency(half * (half * spectrum + step * third), time + step)[0]
        return half * (half * (spectrum + step / 6 * first) + step / 3 * (second + third)) + step / 6 * fourth
