"""The graph, in ONNX's text format. `constants.py` makes the weights that it names.

Tokens are packed as [tokens, width], so no work goes into padding. Attention loops over runs, which are neighbouring
texts of one length and one adapter. No number in a text's result then depends on another text, to the last bit. int8
needs that, since its rounding would magnify the smallest difference.

    embedded    [tokens, width], before the first layer norm, or else the states under the layer `first`
    runs        a row for each: its first token, its end, its texts, their length, −1, and its adapter's place or −1
    first       the lowest layer to run
    depth       the lowest layer not to run
    downs, ups  [places, inputs, outputs]: from each adapter's place on, a query's and a value's matrix for each layer
    adapted     the lowest layer that any of those adapters changes

It gives `states0`, `states1` and so on. The other layer norms' outputs are `entered`, and `middle0` and so on.
"""

from typing import Literal

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt

# GELU is never below −0.17, so nearly all of the 256 levels can go to positive values.
_GELU_ZERO, _GELU_LOWEST = 16, 0.17


class BertConfig(BaseModel, defer_build=True):
    """What the graph needs of a hub model's config. One that does not validate is left to the library."""

    model_type: Literal["bert", "roberta", "xlm-roberta"]
    hidden_act: Literal["gelu"]
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    layer_norm_eps: PositiveFloat
    pad_token_id: NonNegativeInt
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False


def graph_text(config: BertConfig, int8: bool) -> str:
    layers = range(config.num_hidden_layers)
    outputs = ", ".join(f"float[?, ?] states{layer}, float[?, ?] middle{layer}" for layer in layers)
    return f"""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        bert (float[?, ?] embedded, int64[?, 6] runs, int64 first, int64 depth,
              float[?, ?, ?] downs, float[?, ?, ?] ups, int64 adapted)
        => (float[?, ?] entered, {outputs})
        <int64[4] run_parts = {{1, 1, 3, 1}}, int64[1] no_place = {{-1}}> {{
            {_levels() if int8 else ""}
            {_normalised(config, "embedded", "entered")}
            no_layer = Constant <value_int = 0> ()
            from_embeddings = Equal(first, no_layer)
            lowest = Where(from_embeddings, entered, embedded)
            counts = Shape <end = 1> (runs)
            count = Squeeze(counts)
            {"".join(_if_needed(config, layer, int8) for layer in layers)}
        }}"""


def _if_needed(config: BertConfig, layer: int, int8: bool) -> str:
    """The engine runs a whole graph, whichever outputs are asked for. A layer that is not run passes its input on."""
    below = f"states{layer - 1}" if layer else "lowest"
    # The tanh form is a third quicker, and its error is far under one step of int8.
    gelu = "FastGelu" if int8 else "BiasGelu"
    # Apart, these two additions and a layer norm take a third of the time of the engine's fused operator.
    return f"""
        layer{layer} = Constant <value_int = {layer}> ()
        under_top{layer} = Less(layer{layer}, depth)
        reached{layer} = GreaterOrEqual(layer{layer}, first)
        needed{layer} = And(under_top{layer}, reached{layer})
        states{layer}, middle{layer} = If(needed{layer}) <
            then_branch = block () => (float[?, ?] outer{layer}, float[?, ?] inner{layer}) {{
                {_product(below, f"qkv{layer}", config.hidden_size, int8, smoothed=True)}
                {_attention(config, layer, below)}
                {_product("attended", f"mixed{layer}", config.hidden_size, int8)}
                first_sum = Add(mixed{layer}, {below})
                first_biased = Add(first_sum, mixed{layer}_bias)
                {_normalised(config, "first_biased", f"inner{layer}")}
                {_product(f"inner{layer}", f"wide{layer}", config.hidden_size, int8, smoothed=True)}
                active = com.microsoft.{gelu}(wide{layer}, wide{layer}_bias)
                {_product("active", f"narrow{layer}", config.intermediate_size, int8, after_gelu=True)}
                second_sum = Add(narrow{layer}, inner{layer})
                second_biased = Add(second_sum, narrow{layer}_bias)
                {_normalised(config, "second_biased", f"outer{layer}")}
            }},
            else_branch = skip () => (float[?, ?] passed_on, float[?, ?] no_middle) {{
                passed_on = Identity({below})
                no_middle = Constant <value = float[1, 1] {{0}}> ()
            }}>"""


def _normalised(config: BertConfig, inputs: str, name: str) -> str:
    return f"{name} = LayerNormalization <epsilon = {config.layer_norm_eps:e}> ({inputs}, {name}_gain, {name}_shift)"


def _attention(config: BertConfig, layer: int, below: str) -> str:
    def updated(name: str, place: int) -> str:
        return f"""
            {name}_offset = Constant <value_int = {place}> ()
            {name}_place = Add(place, {name}_offset)
            {name}_down = Gather(downs, {name}_place)
            {name}_up = Gather(ups, {name}_place)
            {name}_low = MatMul(inputs, {name}_down)
            {name}_update = MatMul({name}_low, {name}_up)
            {name}_adapted = Add({name}, {name}_update)"""

    def attended(name: str, suffix: str) -> str:
        return f"""{name} = com.microsoft.MultiHeadAttention <num_heads = {config.num_attention_heads}> (
            query{suffix}, key, value{suffix}, qkv{layer}_bias)"""

    return f"""
        layer_adapted = GreaterOrEqual(layer{layer}, adapted)
        empty = SequenceEmpty()
        by_run = Loop(count, , empty) <
            body = run (int64 index, bool going, seq(float[?, ?]) so_far) => (bool goes, seq(float[?, ?]) longer) {{
                goes = Identity(going)
                row = Gather(runs, index)
                start, end, shape, place = Split(row, run_parts)
                packed = Slice(qkv{layer}, start, end)
                by_text = Reshape(packed, shape)
                query, key, value = Split <axis = 2, num_outputs = 3> (by_text)
                has_adapter = Greater(place, no_place)
                needs_update = And(has_adapter, layer_adapted)
                own = If(needs_update) <
                    then_branch = updating () => (float[?, ?, ?] with_adapter) {{
                        packed_inputs = Slice({below}, start, end)
                        inputs = Reshape(packed_inputs, shape)
                        {updated("query", 2 * layer)}
                        {updated("value", 2 * layer + 1)}
                        {attended("with_adapter", "_adapted")}
                    }},
                    else_branch = plain () => (float[?, ?, ?] without) {{ {attended("without", "")} }}>
                flat = Flatten <axis = 2> (own)
                longer = SequenceInsert(so_far, flat)
            }}>
        attended = ConcatFromSequence <axis = 0> (by_run)"""


def _product(inputs: str, name: str, width: int, int8: bool, smoothed: bool = False, after_gelu: bool = False) -> str:
    """Without the bias. In int8 each token has its own scale, where the engine's own rounding has one for a batch."""
    if not int8:
        return f"{name} = MatMul({inputs}, {name}_weight)"
    smoothing = f"{name}_smooth = Mul({inputs}, {name}_smoothing)" if smoothed else ""
    inputs, kind = f"{name}_smooth" if smoothed else inputs, "gelu" if after_gelu else "signed"
    if after_gelu:
        peaks = f"{name}_highest = ReduceMax({inputs}, across)  {name}_peaks = Max({name}_highest, gelu_least_peak)"
    else:
        peaks = f"{name}_sizes = Abs({inputs})  {name}_peaks = ReduceMax({name}_sizes, across)"
    return f"""
        {smoothing}
        {peaks}
        {name}_steps = Mul({name}_peaks, {kind}_level)
        {name}_rounded = QuantizeLinear <axis = 1, block_size = {width}> ({inputs}, {name}_steps, {kind}_zeros)
        {name}_in_steps = com.microsoft.MatMulIntegerToFloat(
            {name}_rounded, {name}_weight, one, {name}_scales, {kind}_zero)
        {name} = Mul({name}_in_steps, {name}_steps)"""


def _levels() -> str:
    """What all the int8 products share."""
    by_kind = (
        f"""
        {kind}_level = Constant <value_float = {1 / (255 - zero):e}> ()
        {kind}_zero = Constant <value = uint8 {{{zero}}}> ()
        {kind}_zeros = Expand({kind}_zero, column)"""
        for kind, zero in (("signed", 128), ("gelu", _GELU_ZERO))
    )
    return f"""
        one = Constant <value_float = 1.0> ()
        across = Constant <value_ints = [1]> ()
        gelu_least_peak = Constant <value_float = {_GELU_LOWEST * (255 - _GELU_ZERO) / _GELU_ZERO:e}> ()
        tokens = Shape <end = 1> (embedded)
        column = Concat <axis = 0> (tokens, across)
        {"".join(by_kind)}"""
