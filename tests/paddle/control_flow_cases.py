"""Python's loops and branches, as Paddle's exporter turns them into operators."""

import paddle

from tests.paddle.declaring import case, floats, given


def branch(x, n):
    if n > 2:
        y, z = x * 2, x.sum()
    else:
        y, z = paddle.concat([x, x]), x.max()
    return y, z


def branch_without_else(x, n):
    if n > 2:
        x = paddle.tanh(x)
    return x + 1


def counted_loop(x, n):
    other = x * 0 + 1
    for _ in range(n):
        x, other = other + 0.5, x * other
    return x, other


def growing_loop(x, n):
    joined = x
    while paddle.shape(joined)[0] < 3 * n:
        joined = paddle.concat([joined, x * joined.mean()])
    return joined


def nested_with_break(x, n):
    for i in range(n):
        for _ in range(i):
            x = x + 1 if x.mean() < 1 else x * 1.5
        if x.mean() > 2:
            break
    return x


def appending(x, n):
    found = [x + 1]
    for _ in range(n):
        x = paddle.tanh(x)
        found.append(x)
    return paddle.stack(found, 1), paddle.concat(found)


def writing_rows(x, n):
    table = paddle.zeros([6, 3])
    for i in range(n):
        table[i] = x[0] * i.astype("float32")
    return table


def replacing_in_array(x, n):
    array = paddle.tensor.create_array("float32", [x, x + 1])
    paddle.tensor.array_write(x * 3, n // 3, array)
    return [paddle.tensor.array_read(array, n * 0 + k) for k in range(2)] + [paddle.tensor.array_length(array)]


class Recurrent(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.cells = paddle.nn.LSTM(3, 2)

    def forward(self, x, n):
        return self.cells(x.unsqueeze(0) * n)[0]


case("exported lstm", [floats(-2, 3), given(2, "float32")], Recurrent(), traced=True)
FUNCTIONS = (branch, branch_without_else, counted_loop, growing_loop, nested_with_break, appending, writing_rows)
for count in (0, 5):
    # Paddle 2 gives a placeholder for a table that no iteration has written.
    for function in FUNCTIONS if count else FUNCTIONS[:-1]:
        case(f"{function.__name__},n={count}", [floats(-2, 3), given(count)], function, traced=True)
    case(f"replacing_in_array,n={count}", [floats(-2, 3), given([count])], replacing_in_array, traced=True)
