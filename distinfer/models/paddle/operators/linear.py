"""Products of matrices, and tables of embeddings."""

from onnx_ir import Value

from distinfer.models.paddle.lowering import Op, lowering
from distinfer.models.paddle.writer import Writer


def _turned(g: Writer, x: Value, wanted: bool) -> Value:
    return g.move_axis(x, -1, -2) if wanted and g.rank(x) > 1 else x


@lowering("matmul matmul_v2 bmm mv", "X Y -> Out")
def matmul(g: Writer, op: Op) -> Value:
    x = _turned(g, op.input("X"), op.flag("transpose_X trans_x transpose_x"))
    y = _turned(g, op.input("Y Vec"), op.flag("transpose_Y trans_y transpose_y"))
    return g.affine(g("MatMul", x, y), op.real("alpha", 1))


def _flat_product(g: Writer, x: Value, x_axes: int, y: Value, y_axes: int) -> Value:
    """Each operand counts as a matrix whose rows are its first axes."""
    matrix = g.reshape(y, g.reduce("ReduceProd", g.shape(y, 0, y_axes), 0), -1)
    product = g("MatMul", g.reshape(x, g.shape(x, 0, x_axes), g.size(matrix, 0)), matrix)
    return g.reshape(product, g.shape(product, 0, -1), g.shape(y, y_axes))


@lowering("mul matmul_with_flatten", "X Y -> Out")
def mul(g: Writer, op: Op) -> Value:
    x_axes, y_axes = op.integer("x_num_col_dims", 1), op.integer("y_num_col_dims", 1)
    return _flat_product(g, op.input("X"), x_axes, op.input("Y"), y_axes)


@lowering("fc", "Input W Bias -> Out")
def fully_connected(g: Writer, op: Op) -> Value:
    result = _flat_product(g, op.input("Input"), op.integer("in_num_col_dims", 1), op.input("W"), 1)
    if bias := op.optional("Bias"):
        result = g("Add", result, g.reshape(bias, -1))
    return g("Relu", result) if op.choice("activation_type", "", "relu") else result


@lowering("linear_v2", "Input W Bias -> Out")
def linear(g: Writer, op: Op) -> Value:
    product = g("MatMul", op.input("Input"), _turned(g, op.input("W"), op.flag("transpose_weight")))
    return g("Add", product, op.input("Bias"))


@lowering("addmm", "Input X Y -> Out")
def addmm(g: Writer, op: Op) -> Value:
    alpha, beta = op.real("Alpha alpha", 1), op.real("Beta beta", 1)
    return g("Gemm", op.input("X"), op.input("Y"), op.input("Input"), alpha=alpha, beta=beta)


@lowering("dot", "X Y -> Out")
def dot(g: Writer, op: Op) -> Value:
    return g.reduce("ReduceSum", g("Mul", op.input("X"), op.input("Y")), -1)


@lowering("einsum", "Operands -> Out")
def einsum(g: Writer, op: Op) -> Value:
    operands, equation = op.inputs("Operands"), op.attribute("equation").replace(" ", "")
    terms, _, result = equation.partition("->")
    # Later axes of the same letter must agree, or be 1.
    sizes = {
        letter: size
        for term, operand in zip(terms.split(","), operands, strict=True)
        for letter, size in zip(term, g.sizes(operand), strict=False)
        if size != 1 and "." not in term
    }
    product = g("Einsum", *operands, equation=equation)
    return g.shaped(product, [sizes.get(letter) for letter in result]) if result.isalpha() else product


_SERVED_TABLES = (
    "is_sparse sparse remote_prefetch grad_inplace trainer_id slot epmap height_sections table_names "
    "entry entry_config table_class"
)


@lowering("lookup_table lookup_table_v2 embedding", "Ids W -> Out", inert=_SERVED_TABLES)
def lookup(g: Writer, op: Op) -> Value:
    ids, table, padding = op.input("Ids"), op.input("W"), op.integer("padding_idx", -1)
    ids = g.squeeze(ids, -1) if op.type == "lookup_table" else ids
    rows = g("Where", g("Equal", ids, padding), 0, ids) if padding < -1 else ids
    # ONNX counts a negative id from the table's end. Moved beyond that end, it fails as it does in Paddle.
    rows = g("Where", g("Less", rows, 0), g.cast(g.size(table, 0), g.dtype(ids)), rows)
    found, weights = g("Gather", table, rows), g.known(table)
    if padding == -1 or (padding >= 0 and weights is not None and not weights[padding].any()):
        return found
    return g("Where", g.unsqueeze(g("Equal", ids, padding), -1), 0, found)
