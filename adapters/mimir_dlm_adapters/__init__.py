"""The built-in adapters, one file for each family of models."""

from mimir_dlm_adapters.causal_lm import CausalLM
from mimir_dlm_adapters.diffusion_gemma import DiffusionGemma
from mimir_dlm_adapters.dllm import Dllm
from mimir_dlm_adapters.dream import Dream
from mimir_dlm_adapters.fast_dllm import FastDllm
from mimir_dlm_adapters.illada import ILLaDA
from mimir_dlm_adapters.llada import LLaDA
from mimir_dlm_adapters.llada2 import LLaDA2
from mimir_dlm_adapters.llada_moe import LLaDAMoE
from mimir_dlm_adapters.masked_decoder import DeclaredMasked
from mimir_dlm_adapters.masked_lm import MaskedLM
from mimir_dlm_adapters.mdlm import MDLM
from mimir_dlm_adapters.nemotron import NemotronDiffusion
from mimir_dlm_adapters.remote_code import RemoteCode
from mimir_dlm_adapters.sdar import SDAR
from mimir_dlm_adapters.unsupported import UnsupportedFamily
from mimir_dlm_plugin.core.hooks import Register, hookimpl


@hookimpl
def register_adapters(register: Register) -> None:
    families = (LLaDA, LLaDAMoE, LLaDA2, ILLaDA, Dream, Dllm, MDLM, SDAR, FastDllm, NemotronDiffusion, DiffusionGemma)
    for adapter in (*families, UnsupportedFamily, MaskedLM, CausalLM, DeclaredMasked, RemoteCode):
        register(adapter)
