"""Calls that rearrange, join, pick and write elements."""

from calls.pair import alike, unlike

PAIRS = [
    *alike("bn.reshape(x, (c, r))", "bn.ravel(x)", "bn.swapaxes(cube, 0, 2)", "x.T"),
    *alike("bn.moveaxis(image, 1, -1)", "bn.broadcast_to(row, (r, c))", "bn.squeeze(column, 1)"),
    *alike("bn.atleast_1d(x)", "bn.atleast_2d(v)", "bn.meshgrid(vector, row, indexing='ij')"),
    *alike("bn.concat([x, y])", "bn.concat([x, y], axis=1)", "bn.hstack([x, column])"),
    *alike("bn.vstack([x, row])", "bn.stack([x, y])", "bn.stack([x, y], axis=-1)"),
    *alike("bn.roll(x, 3, 1)", "bn.tile(patch, (2, 2))", "bn.tril(x)", "bn.triu(x)"),
    *alike("bn.diagonal(x)", "bn.diag(vector)", "bn.take(v, places)", "x.T.reshape(-1)"),
    # Indexing
    *alike("x[1]", "x[1, 2]", "x[1:-1, ::2]", "x[..., None]", "x[rows]", "x[:, columns]"),
    *alike("table[ids]", "v[places]", "x[rows, labels]", "x[mask]", "x[kept]"),
    *alike("out[1] = row", "out[1, 2] = 0.5", "out[:, ::2] = 0", "out[:] = y", "out[mask] = 0"),
    *alike("out[shuffled_rows] = y", "out[1:] += y[1:]"),
    *unlike(
        {
            "bn.permute_dims(cube, (2, 0, 1))": "torch.permute(cube, (2, 0, 1))",
            "bn.transpose(x)": "torch.t(x)",
            "bn.matrix_transpose(cube)": "cube.mT",
            "bn.moveaxis(image, 1, -1).reshape(-1)": "image.permute(0, 2, 3, 1).reshape(-1)",
            "bn.expand_dims(x, axis=1)": "torch.unsqueeze(x, 1)",
            "bn.broadcast_arrays(column, row)": "torch.broadcast_tensors(column, row)",
            "bn.flip(x, axis=1)": "torch.flip(x, (1,))",
            "bn.flip(x, axis=1) + y": "torch.flip(x, (1,)) + y",
            "bn.unstack(x)": "torch.unbind(x)",
            "bn.split(x, 2, axis=1)": "torch.chunk(x, 2, 1)",
            "bn.array_split(x, 3)": "torch.tensor_split(x, 3)",
            "bn.repeat(x, 2, axis=1)": "torch.repeat_interleave(x, 2, 1)",
            "bn.repeat(x, counts, axis=0)": "torch.repeat_interleave(x, counts, 0)",
            "bn.pad(x, 2)": "F.pad(x, (2, 2, 2, 2))",
            "bn.pad(x, ((0, 0), (2, 2)), 'reflect')": "F.pad(x, (2, 2), 'reflect')",
            "bn.take(x, rows, axis=0)": "torch.index_select(x, 0, rows)",
            "bn.take_along_axis(x, picks, axis=1)": "torch.gather(x, 1, picks)",
            "bn.dynamic_slice(x, (1, 2), (r // 2, c // 2))": "x[1 : 1 + r // 2, 2 : 2 + c // 2]",
            "bn.dynamic_update_slice(x, y[1:], (1, 0))": "torch.slice_scatter(x, y[1:], 0, 1)",
            "u.at[shuffled].set(v)": "u.index_put((shuffled,), v)",
            "u.at[places].add(v)": "u.index_add(0, places, v)",
            "x.at[rows].add(y)": "x.index_add(0, rows, y)",
            "bn.put(out, shuffled, v)": "out.put_(shuffled, v)",
            "bn.put_along_axis(out, orders, y, 1)": "out.scatter_(1, orders, y)",
        }
    ),
]
