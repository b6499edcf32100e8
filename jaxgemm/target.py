"""Where a kernel runs: the properties of a GPU that matter for choosing and compiling one."""

import re
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxgemm import card as cards

KIB = 1024
MIB = 1024 * KIB
WORD_BYTES = 4  # A register has this size, and so has a bank of shared memory.
CHUNK_BYTES = 16  # TMA and the widest cp.async need this alignment.
SECTOR_BYTES = 32  # Memory reads or writes at least this much.
CACHE_LINE_BYTES = 128  # L2's lines have this size, and so has the widest swizzle.
_SM_REGISTERS = 65536

# An SM's dense 16-bit rate, by capability, for each cycle of the highest clock. Others have 1024.
# Data-centre cards are rated below that clock.
_FLOPS_PER_CYCLE = {80: 2048, 87: 2048, 90: 3784, 100: 7736, 103: 7736}
# mma.sync reaches this share of that rate, where a newer instruction has the whole.
_MMA_SHARES = {9: 0.62, 10: 0.25}
# L2 gives an SM at most so many bytes a cycle if all SMs ask. Graphics chips have 16.
_L2_BYTES_PER_CYCLE = {80: 47, 90: 64, 100: 64, 103: 64}
# cuBLAS reaches this rate in float32, on an SM with so many lanes.
_CUBLAS_FMA_FLOPS_PER_CYCLE = {128: 202, 64: 121}

TENSOR_FAMILIES = ("sm80", "sm90")
FAMILIES = (*TENSOR_FAMILIES, "simt")


@dataclass(frozen=True)
class Target:
    name: str
    capability: int  # It is 90 for compute capability 9.0.
    sm_count: int
    l2_bytes: int
    bytes_per_us: float  # This is the peak memory bandwidth.
    sm_flops_per_us: float  # This is one SM's peak for dense 16-bit products with float32 sums.
    cycles_per_us: float  # This is the SMs' highest clock.
    halves_float32_sums: bool = False  # Whether sums in int32 or float16 run twice as fast.

    @property
    def flops_per_us(self) -> float:
        """The peak of all the SMs together."""
        return self.sm_flops_per_us * self.sm_count

    @property
    def mma_flops_per_us(self) -> float:
        """One SM's peak with mma.sync, for dense 16-bit products with float32 sums."""
        return self.sm_flops_per_us * _MMA_SHARES.get(self.capability // 10, 1)

    @property
    def peaks_with_mma(self) -> bool:
        return self.capability // 10 not in _MMA_SHARES

    @property
    def sm_l2_bytes_per_us(self) -> float:
        """One SM's share of L2's bandwidth."""
        return _L2_BYTES_PER_CYCLE.get(self.capability, 16) * self.cycles_per_us

    @property
    def joins_requests(self) -> bool:
        """Whether L2 answers neighbouring SMs at once, if they ask for the same cache line."""
        return self.capability in _L2_BYTES_PER_CYCLE

    @property
    def float32_lanes(self) -> int:
        """The multiply-adds that an SM's CUDA cores make in a cycle."""
        return 64 if self.capability <= 80 else 128

    @property
    def cublas_fma_flops_per_us(self) -> float:
        """The rate of XLA's float32 products on one SM's CUDA cores."""
        return _CUBLAS_FMA_FLOPS_PER_CYCLE[self.float32_lanes] * self.cycles_per_us

    @property
    def arch(self) -> str:
        return f"sm_{self.capability}"

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a block can have."""
        if self.capability // 10 in (9, 10, 11):
            return 227 * KIB
        return (163 if self.capability in (80, 87) else 99) * KIB

    def clusters(self, size: int) -> int:
        """Returns how many clusters of this many SMs surely run at once. SMs come in pairs, in
        groups whose sizes vary from chip to chip, and a cluster cannot span two groups."""
        stranded = {1: 0, 2: 0, 3: 15, 4: 12, 8: 12}[size]
        return max((self.sm_count - stranded) // size, 1)

    def shared_bytes_each(self, blocks: int) -> int:
        """Returns the shared memory for each of an SM's blocks, less the driver's 1 KiB."""
        return (self.shared_bytes + KIB) // blocks - KIB

    def fitting_blocks(self, registers: int, shared_bytes: int) -> int:
        """Returns how many blocks an SM holds, if each needs this much for all of its threads."""
        return min(_SM_REGISTERS // registers, (self.shared_bytes + KIB) // (shared_bytes + KIB))

    @property
    def families(self) -> tuple[str, ...]:
        """The kernel families that can run here."""
        if self.capability == 90:
            return FAMILIES
        return ("sm80", "simt") if self.capability >= 80 else ()

    @property
    def multiplies_float8(self) -> bool:
        return self.capability >= 89

    @property
    def default_family(self) -> str | None:
        """The family to use, or None where XLA is better."""
        if self.capability == 90:
            return "sm90"
        return "sm80" if self.capability // 10 in (8, 10, 12) else None

    @property
    def outruns_kernels(self) -> bool:
        """Whether XLA has an instruction for the tensor cores that no family of ours uses."""
        return self.capability // 10 == 10

    def refusal(self, family: str | None) -> str | None:
        """Says why matmuls on this GPU are left to XLA, unless a family is forced."""
        if family or self.default_family:
            return None
        return f"no kernel family is meant for {self.name} ({self.arch})"


def _card(
    name: str, capability: int, sms: int, l2_mib: int, gb_s: int, tflop_s: int, mhz: int
) -> Target:
    rates = gb_s * 1e3, tflop_s * 1e6 / sms, mhz
    return Target(name, capability, sms, l2_mib * MIB, *rates, name.startswith("rtx"))


# These serve to compile without the GPU. The figures are from datasheets.
TARGETS = {
    card.name: card
    for card in (
        _card("h100", 90, 132, 50, 3350, 989, 1980),
        _card("h200", 90, 132, 60, 4800, 989, 1980),
        _card("a100", 80, 108, 40, 2039, 312, 1410),
        _card("a10", 86, 72, 6, 600, 125, 1695),
        _card("rtx3090", 86, 82, 6, 936, 71, 1695),
        _card("l40", 89, 142, 96, 864, 181, 2490),
        _card("l4", 89, 58, 48, 300, 121, 2040),
        _card("rtx4080", 89, 76, 64, 717, 97, 2505),
        _card("rtx4090", 89, 128, 72, 1008, 165, 2520),
        _card("rtx5090", 120, 170, 96, 1792, 210, 2407),
        _card("b200", 100, 148, 126, 7700, 2250, 1965),
        _card("t4", 75, 40, 4, 320, 65, 1590),
    )
}


def named(name: str) -> Target:
    if not isinstance(name, str) or name.lower() not in TARGETS:
        raise ValueError(f"unknown target {name!r}: choose one of {', '.join(TARGETS)}")
    return TARGETS[name.lower()]


def of_kind(device_kind: str) -> Target | None:
    """Returns the listed card for a device's name, such as "NVIDIA GeForce RTX 4090"."""
    squeezed = device_kind.lower().replace(" ", "")
    return next((card for name, card in TARGETS.items() if name in squeezed), None)


def platform_of(backend: Any) -> str:
    """Returns a backend's platform, which for NVIDIA is "cuda". JAX says "gpu" for any maker."""
    if backend.platform != "gpu":
        return backend.platform
    capability = getattr(first_device(backend), "compute_capability", "")  # AMD's is like "gfx942".
    return "cuda" if re.fullmatch(r"\d+\.\d[af]?", capability) else "non-NVIDIA gpu"


def first_device(backend: Any) -> Any:
    # A topology, which serves to compile ahead of time, has no local devices.
    return (backend.local_devices() or backend.devices())[0]


def default_platform() -> str:
    """Returns the platform on which JAX runs a program that names none."""
    return platform_of(jax.devices()[0].client)


def of_device(device: Any) -> Target:
    """Returns the target for one of JAX's CUDA devices, with what the driver says about it.

    A topology's device has no driver, and takes after the nearest listed card.
    """
    major, minor = device.compute_capability.split(".")
    capability = 10 * int(major) + int(minor.rstrip("af"))
    card = of_kind(device.device_kind)
    if card is None or card.capability != capability:
        card = min(TARGETS.values(), key=lambda card: abs(card.capability - capability))
    card = replace(card, name=device.device_kind, capability=capability, sm_count=device.core_count)
    card = replace(card, halves_float32_sums="GeForce" in card.name)
    is_local = device in device.client.local_devices()
    found = cards.properties(device.local_hardware_id) if is_local else None
    return _with_properties(card, found) if found else card


def _with_properties(card: Target, found: cards.Properties) -> Target:
    """The driver does not give the tensor cores' rate, which follows from the kind of card."""
    per_cycle = _FLOPS_PER_CYCLE.get(card.capability, 1024)
    if card.halves_float32_sums or re.search(r"\bL(2|20|40)$", card.name):  # These halve all rates.
        per_cycle //= 2
    return replace(
        card,
        l2_bytes=found.l2_bytes,
        bytes_per_us=found.bytes_per_us or card.bytes_per_us,  # An integrated GPU reports none.
        sm_flops_per_us=per_cycle * found.cycles_per_us,
        cycles_per_us=found.cycles_per_us,
    )


def known(name: str | None, backend: Any) -> Target | None:
    """Returns the GPU that an option names, or else the backend's, if it has one."""
    if name is not None:
        return named(name)
    is_cuda = backend is not None and platform_of(backend) == "cuda"
    return of_device(first_device(backend)) if is_cuda else None


def find(name: str | None, backend: Any) -> Target:
    """Returns the known GPU, or else the abstract mesh's. Raises if there is none."""
    if target := known(name, backend or jax.devices()[0].client):
        return target
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    if abstract is not None and (target := of_kind(abstract.device_kind)):
        return target
    raise RuntimeError(
        "jaxgemm is lowering for CUDA, but JAX has no GPU to say which. Name one, as in "
        '`with jaxgemm.options(target="h100"):`, or check the NVIDIA driver and JAX\'s CUDA plugin.'
    )
