"""Oracles that answer from a picture's pixels, and tiny real models with random weights."""

import json
import re

import numpy as np
import tiny_models
import torch
import transformers
from PIL import ImageColor
from scipy import ndimage
from tokenizers import Tokenizer, models, pre_tokenizers

from hwbed.methods.detailmaster import Record, region_of, scenes

_PALETTE = np.array([ImageColor.getrgb(code) for code in scenes.COLOURS.values()], float)
_FILLS = {"square": 1, "circle": 0.785, "triangle": 0.5, "star": 0.38}


def seen(image):
    """Return the colour and box of each shape, by the share of its box that it fills."""
    pixels, found = torch.tensor(np.asarray(image)[::2, ::2]).short().numpy(), {}
    red, green, blue = pixels.transpose(2, 0, 1)
    coloured = (abs(red - green) + abs(green - blue) > 80) & ((green > 0) | (blue > 0))  # Not a drawn box.
    labels, _ = ndimage.label(ndimage.binary_dilation(coloured, iterations=1))
    for label, place in enumerate(ndimage.find_objects(labels), 1):
        own = coloured[place] & (labels[place] == label)
        ys, xs = np.nonzero(own)
        if len(ys) > 200:
            fill = len(ys) / (np.ptp(ys) + 1) / (np.ptp(xs) + 1)
            likeness = _PALETTE @ pixels[place][own].mean(0) / np.linalg.norm(_PALETTE, axis=1)
            xs, ys = 2 * (xs + place[1].start), 2 * (ys + place[0].start)
            name = min(_FILLS, key=lambda name: abs(_FILLS[name] - fill))
            found[name] = (
                list(scenes.COLOURS)[likeness.argmax()],
                (xs.min(), ys.min(), xs.max() + 2, ys.max() + 2),
            )
    return found


def _looks(image):
    pixels = np.asarray(image)
    edge = pixels[:, -1, 0]
    blocky = (pixels[::8, ::8] == pixels[7::8, 7::8]).all()
    return [
        pair[int(which)]
        for pair, which in zip(
            scenes.LOOKS.values(), (np.ptp(edge) > 0, edge.max() < 99, blocky), strict=True
        )
    ]


class Oracle:
    """A detector and a judge for rendered scenes. It shares no code with their answer key."""

    name = "oracle"

    def __init__(self):
        self.calls = []

    def detect(self, image, names):
        shapes = seen(image)
        return [shapes[name][1] if name in shapes else None for name in names]

    def ask(self, image, questions, max_tokens):
        self.calls.append(list(questions))
        shapes = image and seen(image)
        replies = [self.reply(image, shapes, question) for question in questions]
        return [r if isinstance(r, str) else "Yes." if r else "No." for r in replies]

    def reply(self, image, shapes, question):
        if m := re.search(r"bounding box of the (\w+)", question):
            return json.dumps([int(each) for each in shapes[m[1]][1]])
        if m := re.search(r'the (\w+) in this image have the attribute "(.*)"', question):
            return m[1] in shapes and m[2].removeprefix("color:") == shapes[m[1]][0]
        if m := re.search(r"at (\[.*\]).* in the (.*) part", question):
            return region_of(json.loads(m[1])) == m[2]
        if m := re.search(r'image\? "The (\w+) is (.*) the (\w+)\."', question):
            if m[1] not in self.whole or m[3] not in self.whole:
                return False
            axis, sign = {
                "to the left of": (0, -1),
                "to the right of": (0, 1),
                "above": (1, -1),
                "below": (1, 1),
            }[m[2]]
            return sign * (self.whole[m[1]][1][axis] - self.whole[m[3]][1][axis]) > 0
        if m := re.search(r"image's \w+\? \"(.*)\"", question):
            self.whole = shapes
            return m[1] in _looks(image)
        if m := re.search(r"following: (\w+)", question):
            return m[1] in shapes
        return self.written(image, shapes, question)

    def written(self, image, shapes, question):
        if "List the main things" in question:
            return json.dumps(list(shapes))
        if m := re.search(r"attributes of the (\w+)", question):
            return f"{shapes[m[1]][0]}, color:{shapes[m[1]][0]}"
        if m := re.search(r"Describe the (\w+)", question):
            return _looks(image)[["background", "lighting", "style"].index(m[1])]
        if m := re.match(r"Description: (.*)\nDetails: (.*)\n", question):
            return f"{m[1]} {m[2]}"
        if m := re.match(r'(.*)\nQuestion: Is "(.*)" mentioned', question):
            return m[2] in m[1]
        return "Object" if "one word" in question else "The shapes lie apart."


class Scripted:
    """Gives fixed boxes, and the reply of the first pattern that a question has."""

    name = "scripted"

    def __init__(self, boxes=None, replies=None):
        self.boxes, self.replies, self.asked = boxes or {}, replies or {}, []

    def detect(self, image, names):
        return [self.boxes.get(name) for name in names]

    def ask(self, image, questions, max_tokens):
        self.asked += [(image, question) for question in questions]
        return [next((r for key, r in self.replies.items() if key in q), "Yes") for q in questions]


def record(image_id="a.jpg", **changes):
    fields = {
        "image_id": image_id,
        "polished_prompt": "A brown dog runs. It is sunny. The dog is left of a ball.",
        "character_attributes": [
            {"main_character": "dog", "characteristics_list": ["brown"], "cls": "animal"}
        ],
        "character_locations": [{"main_character": "dog", "position": "The lower left part of the image"}],
        "scene_attributes": [
            {"scene_attribute": "light", "content": "It is sunny."},
            {"scene_attribute": "spatial", "content": ["The dog is left of a ball."]},
        ],
        "dataset_target": "own",
    }
    return Record.model_validate(fields | changes)


_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEXT = _SIZES | {"num_key_value_heads": 2, "num_hidden_layers": 2, "initializer_range": 0.5}
_TEMPLATE = (
    "w0 {% for part in messages[0]['content'] %}{{ 'IMAGE' if part['type'] == 'image' else part['text'] }}"
    "{% endfor %} w1"
)


def _saved(folder, model, processor):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def chat_tokenizer(*special):
    words = Tokenizer(
        models.WordLevel({w: i for i, w in enumerate(["?", "</s>", *tiny_models.WORDS])}, unk_token="?")
    )
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="</s>", pad_token="</s>", extra_special_tokens=list(special)
    )


def clip_tokenizer(limit):
    """A token for each letter."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    return transformers.CLIPTokenizer({w: i for i, w in enumerate(words)}, [], model_max_length=limit)


_CLIP = _SIZES | {"vocab_size": 514, "bos_token_id": 512, "eos_token_id": 513, "pad_token_id": 0}


def smolvlm(folder):
    torch.manual_seed(0)
    pixels = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    tokenizer = chat_tokenizer("<image>", "<global-img>")
    processor = transformers.Idefics3Processor(pixels, tokenizer, 4, _TEMPLATE.replace("IMAGE", "<image>"))
    config = transformers.Idefics3Config(
        vision_config=_SIZES | {"image_size": 32, "patch_size": 8, "initializer_range": 0.5},
        text_config=_TEXT | {"model_type": "llama", "vocab_size": len(tokenizer), "pad_token_id": 0},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    return _saved(folder, transformers.Idefics3ForConditionalGeneration(config), processor)


def qwen(folder):
    """The paper's judge, with the files that its repository has."""
    torch.manual_seed(0)
    special = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    tokenizer = chat_tokenizer(*special)
    tokenizer.save_pretrained(folder)
    pixels = {"min_pixels": 3136, "max_pixels": 12845056, "patch_size": 14, "merge_size": 2}
    pixels |= {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen2_5_VLProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    template = _TEMPLATE.replace("IMAGE", "".join(special[:3]))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 100}
    config = transformers.Qwen2_5_VLConfig(
        vision_config={
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 16,
        },
        text_config=_TEXT
        | {"vocab_size": len(tokenizer), "rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 1},
        **dict(zip(names, tokenizer.convert_tokens_to_ids(special), strict=True)),
    )
    transformers.Qwen2_5_VLForConditionalGeneration(config).save_pretrained(folder)
    return folder


def owlvit(folder):
    torch.manual_seed(0)
    config = transformers.OwlViTConfig(
        text_config=_CLIP, vision_config=_SIZES | {"image_size": 32, "patch_size": 8}, projection_dim=16
    )
    model = transformers.OwlViTForObjectDetection(config)
    for weight in model.box_head.parameters():  # As drawn, they put every box at an edge.
        weight.data *= 0.02
    pixels = transformers.OwlViTImageProcessorPil(size={"height": 32, "width": 32})
    return _saved(folder, model, transformers.OwlViTProcessor(pixels, clip_tokenizer(16)))


def blip(folder):
    torch.manual_seed(0)
    text = _SIZES | {"vocab_size": 64, "bos_token_id": 1, "sep_token_id": 1, "eos_token_id": 1}
    config = transformers.BlipConfig(
        text_config=text, vision_config=_SIZES | {"image_size": 32, "patch_size": 8, "initializer_range": 0.1}
    )
    pixels = transformers.BlipImageProcessorPil(size={"height": 32, "width": 32})
    return _saved(
        folder,
        transformers.BlipForImageTextRetrieval(config),
        transformers.BlipProcessor(pixels, chat_tokenizer()),
    )


def stable_diffusion(folder):
    import diffusers

    torch.manual_seed(0)
    blocks = {"block_out_channels": (4,), "norm_num_groups": 2, "layers_per_block": 1, "sample_size": 8}
    unet = diffusers.UNet2DConditionModel(
        **blocks,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(**blocks),
        transformers.CLIPTextModel(transformers.CLIPTextConfig(**_CLIP)),
        clip_tokenizer(77),
        unet,
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        None,
        None,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    return folder
