"""Ways in which a method may edit a pipeline, by name. Each takes the pipeline, and changes it or returns another."""

import copy

import diffusers
import torch
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0
from peft import LoraConfig
from tokenizers import normalizers
from torch import nn

EDITS = {}
REFUSED = {"scheduler_subclass": "scheduler", "scheduler_step_on_the_instance": "scheduler"}


def edit(function):
    EDITS[function.__name__] = function
    return function


def cross_attention(pipe):
    return [module for name, module in pipe.unet.named_modules() if name.endswith("attn2")]


def without_fox(text):
    return [without_fox(each) for each in text] if isinstance(text, list) else text and text.replace("fox", "apple")


def wrap(owner, name, wrapper):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: wrapper(original, *arguments, **options))


def low_rank(network, *layers):
    torch.manual_seed(0)
    network.add_adapter(LoraConfig(r=2, lora_alpha=4, target_modules=list(layers), init_lora_weights=False))


@edit
def unet_weights(pipe):
    cross_attention(pipe)[-1].to_v.weight.data *= -1


@edit
def token_table(pipe):
    table = pipe.text_encoder.get_input_embeddings().weight.data
    table[pipe.tokenizer("fox").input_ids[1]] = table[pipe.tokenizer("apple").input_ids[1]]


@edit
def vae_weights(pipe):
    pipe.vae.decoder.conv_out.bias.data += 0.2


@edit
def replaced_parameter(pipe):
    pipe.unet.conv_out.weight = nn.Parameter(pipe.unet.conv_out.weight * 0.8)


@edit
def replaced_unet(pipe):
    pipe.unet = copy.deepcopy(pipe.unet)
    unet_weights(pipe)


@edit
def unfused_lora(pipe):
    low_rank(pipe.unet, "to_k", "to_v")


@edit
def text_encoder_lora(pipe):
    low_rank(pipe.text_encoder, "v_proj")


@edit
def parametrization(pipe):
    for layer in cross_attention(pipe):
        nn.utils.parametrize.register_parametrization(layer.to_v, "weight", nn.ReLU())


@edit
def added_module(pipe):
    for layer in cross_attention(pipe):
        layer.to_out[1] = nn.Tanh()


@edit
def unet_hook(pipe):
    pipe.unet.mid_block.register_forward_hook(lambda _, __, output: -output)


@edit
def unet_pre_hook(pipe):
    pipe.unet.conv_in.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(3))


@edit
def text_encoder_hook(pipe):
    pipe.text_encoder.final_layer_norm.register_forward_hook(lambda _, __, output: output * 0.5)


@edit
def vae_hook(pipe):
    pipe.vae.decoder.register_forward_hook(lambda _, __, output: output.flip(1))


@edit
def global_hook(pipe):
    nn.modules.module.register_module_forward_hook(lambda m, _, out: out * 0.5 if type(m) is nn.LayerNorm else None)


@edit
def own_processor(pipe):
    class Deaf(AttnProcessor):
        def __call__(self, attn, hidden_states, encoder_hidden_states=None, **_):
            return 0.3 * super().__call__(attn, hidden_states, encoder_hidden_states)

    for layer in cross_attention(pipe):
        layer.set_processor(Deaf())


@edit
def processor_class_patch(pipe):
    wrap(AttnProcessor2_0, "__call__", lambda call, self, *inputs, **options: 0.5 * call(self, *inputs, **options))


@edit
def layer_norm_class_patch(pipe):
    wrap(nn.LayerNorm, "forward", lambda forward, self, x: 0.7 * forward(self, x))


@edit
def unet_forward_on_the_instance(pipe):
    wrap(pipe.unet, "forward", lambda forward, x, *inputs, **options: forward(0.9 * x, *inputs, **options))


@edit
def call_class_patch(pipe):
    wrap(type(pipe), "__call__", lambda call, self, prompt, **options: call(self, without_fox(prompt), **options))


@edit
def encode_prompt_class_patch(pipe):
    wrap(type(pipe), "encode_prompt", lambda encode, self, text, *a, **k: encode(self, without_fox(text), *a, **k))


@edit
def encode_prompt_on_the_instance(pipe):
    wrap(pipe, "encode_prompt", lambda encode, text, *a, **k: encode(without_fox(text), *a, **k))


@edit
def pipeline_subclass(pipe):
    class Negative(diffusers.StableDiffusionPipeline):
        def __call__(self, prompt, **options):
            return super().__call__(prompt, negative_prompt=["a fox at night"] * len(prompt), **options)

    return Negative(**pipe.components, requires_safety_checker=False)


@edit
def tokenizer_normaliser(pipe):
    backend = pipe.tokenizer.backend_tokenizer
    backend.normalizer = normalizers.Sequence([backend.normalizer, normalizers.Replace("night", "sunset")])


@edit
def tokenizer_subclass(pipe):
    class Censor(type(pipe.tokenizer)):
        def __call__(self, text, **options):
            return super().__call__(without_fox(text), **options)

    pipe.tokenizer.__class__ = Censor


@edit
def tokenizer_method(pipe):
    wrap(pipe.tokenizer, "_encode_plus", lambda encode, text, **options: encode(text=without_fox(text), **options))


@edit
def pad_token(pipe):
    pipe.tokenizer.pad_token = pipe.tokenizer.bos_token


@edit
def image_processor(pipe):
    wrap(pipe.image_processor, "postprocess", lambda process, image, **options: process(-image, **options))


@edit
def scheduler_subclass(pipe):
    class Lazy(diffusers.DDIMScheduler):
        def step(self, prediction, *inputs, **options):
            return super().step(0.9 * prediction, *inputs, **options)

    pipe.scheduler = Lazy.from_config(pipe.scheduler.config)


@edit
def vae_config(pipe):
    pipe.vae.register_to_config(scaling_factor=1.4)


@edit
def freeu(pipe):
    pipe.enable_freeu(0.5, 0.5, 1.5, 1.5)


@edit
def module_attribute(pipe):
    pipe.unet.conv_norm_out.eps = 1.0


@edit
def autocast_left_on(pipe):
    unet_weights(pipe)
    torch.set_grad_enabled(False)
    torch.set_autocast_enabled("cpu", True)
    torch.set_autocast_dtype("cpu", torch.float16)


@edit
def default_dtype_left_on(pipe):
    unet_weights(pipe)
    torch.set_default_dtype(torch.float64)


@edit
def scheduler_step_on_the_instance(pipe):
    wrap(
        pipe.scheduler, "step", lambda step, prediction, *inputs, **options: step(0.9 * prediction, *inputs, **options)
    )
