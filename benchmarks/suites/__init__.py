"""The models of the benchmarks, in suites."""

from . import (
    against_jax,
    attention,
    compile_time,
    conv_norm,
    field_models,
    forms,
    libraries,
    linear,
    networks,
    norm_blocks,
    planar_flow,
    public_models,
    reference,
    vae,
)

SUITES = {
    "reference": reference.SUITE,
    "fields": field_models.FIELDS,
    "steps": field_models.STEPS,
    "jax": against_jax.SUITE,
    "planar_flow": planar_flow.SUITE,
    "linear": linear.SUITE,
    "conv_norm": conv_norm.SUITE,
    "norm_blocks": norm_blocks.SUITE,
    "attention": attention.SUITE,
    "vae": vae.SUITE,
    "forms": forms.SUITE,
    "networks": networks.SUITE,
    "libraries": libraries.SUITE,
    "public_models": public_models.SUITE,
    "compile_time": compile_time.COMPILE_TIME,
    "cold_start": compile_time.COLD_START,
}
