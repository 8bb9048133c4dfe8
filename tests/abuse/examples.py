"""Valid calls of what has no example in a docstring of its own."""

_METHODS = """
all() any() argmax() argmin() astype(bn.int8) clip(0,1) copy() cumprod(0) cumsum(0) dot(x) fill(1)
flatten() max() mean() min() prod() ravel() reshape(4,1) round() squeeze() std() sum() var()
swapaxes(0,1) take([0]) tobytes() ravel().searchsorted(x) at[0].set(x[0]) at[0].add(x[0])
at.__getitem__((0,1)).set(1) __getitem__((0,1)) __setitem__((0,1),x[0,0]) __contains__(1)
__format__('') __array__() __dlpack__() __deepcopy__({}) __eq__(x) __lt__(x) __divmod__(x)
__pow__(x) __matmul__(x) __truediv__(x) __rtruediv__(x) __itruediv__(x)
"""
_OPERATORS = "add sub mul floordiv mod pow matmul and or xor lshift rshift"

_OTHERS = """
bn.jit(bn.sum).explain(x)
bn.vmap(bn.sum)(x)

f = bn.custom_vjp(bn.sin)
f.defvjp(lambda x: (x, x), lambda residual, slope: (slope,))
bn.grad(f)(1.0)

grads = bn.grad(lambda model: model.bias.sum())(nn.Linear(2, 1))
grads.get("bias")

stream = bn.random.Generator(0)
stream.seed(1)
stream.set_state(stream.get_state())
stream.permutation(3)

nn.LogSigmoid()(x), nn.Sigmoid()(x), nn.Tanh()(x)

bn.export(bn.sin, (x,), "a.burnish", input_names=["x"], dynamic_axes={"x": {1: "n"}})
bn.export(nn.Linear(2, 1), (x,), "a.burnish")
program = bn.load_program("a.burnish")
program.load_state_dict(program.state_dict())
program.__call__(x)
program.save("b.burnish")

bn.export(bn.sin, [x], "a.onnx", input_names=["x"], output_names=["y"])

model, data = nn.Linear(2, 2), (x, x)
options = dict(loss="mse", optimizer=optim.SGD(model), epochs=1, verbose=False)
bn.train.fit(model, data, validation=data, metrics=["mae"], callbacks=[], **options)

sizes = dict(hidden_size=4, intermediate_size=4, num_attention_heads=2, num_hidden_layers=1)
sizes, tokens = dict(sizes, vocab_size=9), bn.asarray([[1, 2]])
bn.models.Llama(config=sizes).features(tokens)
bert = bn.models.BERT(config=sizes)
bert.pool(bert.features(tokens))
"""

EXAMPLES = [
    *(f"x = bn.ones((2, 2)); x.{call}" for call in _METHODS.split()),
    *(
        f"x = bn.ones((2, 2), 'int32'); x.__{form}{name}__(x)"
        for name in _OPERATORS.split()
        for form in ("", "r", "i")
    ),
    *(f"x = bn.ones((2, 2))\n{source}" for source in _OTHERS.split("\n\n")),
]
