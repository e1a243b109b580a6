"""A case for each operator rule: a function, and its operands' shapes.

In a shape, a digit is that size and a letter is one of `SIZES`. A prefix gives an operand that is
no differentiable float: `a:` holds indices below the size `a`, and `?:` flags.
"""

import torch
import torch.nn.functional as F

# On a 3 by 2 mesh the first sizes divide. The second leave short and empty shards.
SIZES = {
    "even": {"a": 6, "b": 12, "c": 6, "d": 6},
    "uneven": {"a": 5, "b": 7, "c": 2, "d": 4},
}


def in_place(method, *args):
    return lambda x, *others: getattr(x.clone(), method)(*others, *args)


def with_out(x, y):
    out = torch.zeros_like(x)
    torch.mul(x.detach(), y.detach(), out=out)
    return out


def written_slices(x, y):
    x = x.clone()
    x[1] = y
    x[:, 1:3] *= 2
    return x


def written_by_index(x, index, y):
    x = x.clone()
    x[:, index[:1]] = y
    return x


def batch_norm(training):
    def function(x, weight, bias):
        mean, variance = torch.zeros_like(weight), torch.ones_like(weight)
        return F.batch_norm(x, mean, variance, weight, bias, training), mean, variance

    return function


def attention(**options):
    return lambda *tensors: F.scaled_dot_product_attention(*tensors, **options)


def cross_entropy(**options):
    return lambda x, target: F.cross_entropy(x, target, **options)


def searches(x, y):
    bounds = x.detach().sort().values
    return torch.searchsorted(bounds, y.detach()), torch.searchsorted(bounds[0], y.detach())


def definite(x):
    return x @ x.mT + torch.eye(3)


def solutions(x, y):
    root = torch.linalg.cholesky(definite(x))
    return (
        torch.linalg.solve(definite(x), y),
        torch.linalg.solve(definite(x), y[..., 0]),
        torch.linalg.solve_triangular(root, y, upper=False),
        torch.cholesky_solve(y, root),
        torch.cholesky_inverse(root),
    )


def foreach(x, y):
    x, y = x.detach().clone(), y.detach()
    sums = torch._foreach_add([x, y], [y, y], alpha=2)
    torch._foreach_lerp_([x], [y], 0.25)
    torch._foreach_addcmul_([x], [y], [sums[0]], 0.5)
    return x, *sums, *torch._foreach_norm([x, y]), *torch._foreach_max([y])


def fused_adamw(weight, gradient):
    weight, gradient = weight.detach().clone(), gradient.detach()
    first, second = torch.zeros_like(weight), torch.zeros_like(weight)
    options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-3}
    lists = [weight], [gradient], [first], [second], [], [torch.ones(())]
    torch._fused_adamw_(*lists, **options, amsgrad=False, maximize=False)
    return weight, first, second


CASES = {
    # Pointwise
    "add": (lambda x, y: torch.add(x, y, alpha=2), "ab", "ab"),
    "sub, broadcast": (torch.sub, "a1", "b"),
    "mul": (torch.mul, "ab", "b"),
    "scalars": (lambda x: (x + 1, 2 - x, x * 3, x / 2, -x, x.detach() * torch.inf, x**2), "ab"),
    "floor division": (lambda x: torch.div(x * 4, 3, rounding_mode="floor"), "ab"),
    "activations": (
        lambda x: (x.relu(), F.gelu(x), F.silu(x), F.hardswish(x), F.logsigmoid(x)),
        "ab",
    ),
    "where": (torch.where, "?:ab", "ab", ""),
    "masked_fill": (lambda x, mask: x.masked_fill(mask, 2.0), "ab", "?:b"),
    "prelu": (F.prelu, "ab", "b"),
    "add_": (in_place("add_"), "ab", "b"),
    "mul_": (in_place("mul_"), "ab", "ab"),
    "scalars in place": (lambda x: x.clone().add_(1).mul_(2).clamp_(-1, 1), "ab"),
    "out": (with_out, "ab", "ab"),
    # Creation
    "casts": (lambda x: (x.float().double(), x.long(), x.t().contiguous()), "ab"),
    "like": (lambda x: (torch.ones_like(x), torch.full_like(x, 2), x.new_ones(x.size(0), 3)), "ab"),
    "copy_": (in_place("copy_"), "ab", "b"),
    "fills": (lambda x: (x.clone().fill_(2), x.clone().zero_()), "ab"),
    # Products
    "mm": (torch.mm, "ab", "bc"),
    "addmm": (lambda b, x, w: torch.addmm(b, x, w, beta=2, alpha=3), "c", "ab", "bc"),
    "linear": (F.linear, "acb", "db", "d"),
    "addmm, few terms": (torch.addmm, "d", "ac", "cd"),
    "bmm": (torch.bmm, "acb", "abd"),
    "baddbmm": (torch.baddbmm, "1cd", "acb", "abd"),
    "bilinear": (F.bilinear, "ab", "ac", "dbc"),
    "addbmm": (torch.addbmm, "cd", "acb", "abd"),
    "mv": (torch.mv, "ab", "b"),
    "addmv": (torch.addmv, "a", "ab", "b"),
    "addr": (torch.addr, "ab", "a", "b"),
    "dot": (torch.dot, "b", "b"),
    "einsum": (lambda x, y: torch.einsum("acb,db->dac", x, y), "acb", "db"),
    # Reductions
    "sum": (lambda x: (x.sum(), x.sum(0), x.sum((0, 2), keepdim=True), x.nansum(1)), "abc"),
    "mean": (lambda x: (x.mean(), x.mean(-1), x.mean(0, keepdim=True)), "ac"),
    "prod": (lambda x: (x.prod(), x.prod(1)), "ac"),
    "extremes": (lambda x: (x.amax(0), x.amin(1, keepdim=True), x.max(), x.min()), "ac"),
    "with indices": (lambda x: (*x.max(0), x.argmin(), x.argmax(1), *x.median(1)), "ac"),
    "logical": (lambda x: (x.any(), x.all(0), x.any(1), x.sum(), x.count_nonzero(0)), "?:ac"),
    "integers": (lambda x: (x.amax(0), x.amin(1), x.sum(1), x // 2), "b:ac"),
    "norms": (lambda x: (x.norm(), x.norm(1, 0), x.norm(torch.inf, 1), x.norm(3, 1, True)), "ac"),
    "spread": (lambda x: (x.var(), x.std(0), *torch.var_mean(x, 1, correction=0)), "ac"),
    "logsumexp": (lambda x: x.logsumexp(1), "ac"),
    "along": (lambda x: (x.cumsum(0), *x.sort(1), *x.topk(2), x.flip(0), x.roll(1, 1)), "ab"),
    "glu": (F.glu, "a4"),
    # Softmax and norms
    "softmax": (lambda x: (x.softmax(0), x.log_softmax(-1)), "ac"),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), "acb", "b", "b"),
    "rms_norm": (lambda x, w: F.rms_norm(x, w.shape, w), "ab", "b"),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), "a43", "4", "4"),
    "batch_norm": (batch_norm(True), "acd", "c", "c"),
    "batch_norm, eval": (batch_norm(False), "acd", "c", "c"),
    # Attention
    "attention": (attention(is_causal=True), "acd2", "acd2", "acd2"),
    "attention, masked": (attention(), "acd2", "acb2", "acb2", "?:a1db"),
    "attention, grouped": (attention(enable_gqa=True), "c4d2", "c2d2", "c2d2"),
    # Convolution
    "conv1d": (lambda x, w, b: F.conv1d(x, w, b, padding=1), "acb", "dc3", "d"),
    "conv2d, grouped": (lambda x, w: F.conv2d(x, w, groups=2), "a4d3", "6222"),
    "conv_transpose1d": (F.conv_transpose1d, "ac3", "cd2", "d"),
    "pooling": (lambda x: (F.max_pool2d(x, 2), F.avg_pool2d(x, 2)), "acd3"),
    "resampling": (
        lambda x: (F.interpolate(x, scale_factor=2), F.adaptive_avg_pool2d(x, 2)),
        "ac33",
    ),
    "padding": (lambda x: (F.pad(x, (1, 2), value=3), F.pad(x, (1, 1), mode="reflect")), "acd"),
    # Indexing
    "embedding": (lambda w, index: F.embedding(index, w, padding_idx=1), "ad", "a:bc"),
    "embedding, scaled": (lambda w, i: F.embedding(i, w, scale_grad_by_freq=True), "cd", "c:b"),
    "gather": (lambda x, index: x.gather(1, index), "ab", "b:ac"),
    "scatter_add": (lambda x, index, y: x.scatter_add(1, index, y), "ab", "b:ac", "ac"),
    "index_select": (lambda x, index: x.index_select(1, index), "ab", "b:c"),
    "index_add": (lambda x, index, y: x.index_add(0, index, y), "ab", "a:c", "cb"),
    "index": (lambda x, index: (x[:, index], x[index % 2, :, index % 2]), "abc", "b:d"),
    "index_put": (written_by_index, "ab", "b:d", "a1"),
    "slices": (lambda x: (x[1], x[:, 1:5:2], x[-1:], x[..., None, 0]), "ab"),
    "written slices": (written_slices, "ab", "b"),
    "other views": (lambda x: (x.diagonal(0, 0, 1), x.unfold(1, 3, 2), x.reshape(-1)), "abc"),
    "scatters": (
        lambda x, y: (x.select_scatter(y, 0, 1), x.slice_scatter(y[None], 0, 0, 1)),
        "ab",
        "b",
    ),
    # Concatenation and splitting
    "cat": (lambda x, y: torch.cat([x, y], 1), "ab", "ac"),
    "cat, equal": (lambda x, y: torch.cat([x, y, x]).chunk(3)[1:], "ab", "ab"),
    "stack": (lambda x, y: torch.stack([x, y], 1), "ab", "ab"),
    "split": (lambda x: (*x.split(4, 1), *x.unbind(2)[:2]), "abc"),
    "repeat": (lambda x: x.repeat(2, 1, 3), "ab"),
    "triangles": (lambda x: (x.tril(), x.triu(1)), "acd"),
    "diag_embed": (lambda x: (x.diag_embed(), x.diag_embed(1, 0, 2)), "ac"),
    "renorm": (lambda x: x.renorm(2, 1, 1.0), "ab"),
    "searchsorted": (searches, "ac", "ad"),
    "affine_grid": (lambda x: F.affine_grid(x, (len(x), 1, 3, 4), align_corners=False), "a23"),
    # Linear algebra
    "inverses": (lambda x: (definite(x).inverse(), definite(x).logdet(), x.det()), "a33"),
    "solvers": (solutions, "a33", "a3c"),
    "factors": (lambda x: (torch.linalg.qr(x)[1], torch.linalg.svdvals(x), x.matrix_exp()), "a33"),
    "eigenvalues": (lambda x: torch.linalg.eigh(definite(x))[0], "a33"),
    # Losses
    "margins": (
        lambda x, t: (F.multi_margin_loss(x, t), F.multi_margin_loss(x, t, 2, reduction="none")),
        "ab",
        "b:a",
    ),
    "cross_entropy": (cross_entropy(ignore_index=1), "ba", "a:b"),
    "cross_entropy, each": (cross_entropy(reduction="none"), "ac", "c:a"),
    "cross_entropy, smoothed": (cross_entropy(label_smoothing=0.1), "ab", "b:a"),
    "cross_entropy, spatial": (cross_entropy(reduction="sum"), "cad", "a:cd"),
    "nll_loss, weighted": (lambda x, t, w: F.nll_loss(x, t, w.detach().exp()), "ab", "b:a", "b"),
    "mse_loss": (lambda x, y: (F.mse_loss(x, y), F.mse_loss(x, y, reduction="sum")), "ac", "ac"),
    "other losses": (
        lambda x, y: (F.huber_loss(x, y), F.binary_cross_entropy_with_logits(x, y.sigmoid())),
        "ac",
        "ac",
    ),
    # Optimizers
    "foreach": (foreach, "ac", "ac"),
    "fused": (fused_adamw, "ac", "ac"),
}
