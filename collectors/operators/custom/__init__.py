"""Kernels written in pyasc and PyPTO: the bases for your own, and two suites. See docs/custom-kernels.md."""

from opledger.collectors.operators.custom.pyasc_kernel import PyascKernel
from opledger.collectors.operators.custom.pypto_program import PyptoProgram

__all__ = ["PyascKernel", "PyptoProgram"]
