"""A calculator, as a tool. Settings: calculator.yaml."""

import ast
import operator
from collections.abc import Callable
from decimal import Decimal, DecimalException, localcontext

OPERATORS: dict[type, Callable[..., Decimal]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}


def calculate(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers, brackets and the operators + - * / **, such as (2 + 3.5) * 4.
    """
    # Decimals of a fixed size make every operation quick, where Python's integers would toil at 9**9**9.
    with localcontext(prec=30, Emin=-100, Emax=100):
        try:
            return f"{value_of(ast.parse(expression.strip(), mode='eval').body).normalize():f}"
        except DecimalException:
            raise ValueError("The result is undefined or too large.") from None


def value_of(node: ast.expr) -> Decimal:
    match node:
        case ast.Constant(value=int() | float() as number):
            return Decimal(str(number))
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](value_of(operand))
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](value_of(left), value_of(right))
    raise ValueError(f"Use only numbers, brackets and + - * / **, and not {ast.unparse(node)}.")
