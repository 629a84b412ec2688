"""A shop's pricing, and two milestones of its rewrite."""

from decimal import ROUND_HALF_UP, Decimal

PRICES = {"tea": Decimal("4.35"), "mug": Decimal("9.90"), "kettle": Decimal("31.25")}
BULK_QUANTITY = 10  # the minimum quantity of one SKU for a 10% discount
FREE_SHIPPING_THRESHOLD = Decimal(50)
SHIPPING_FEE = Decimal("4.90")
CENT = Decimal("0.01")


def legacy_quote(cart):
    lines = []
    subtotal = Decimal("0.00")
    for sku in cart:
        amount = PRICES[sku] * cart[sku]
        if cart[sku] >= BULK_QUANTITY:
            amount = (amount * Decimal("0.9")).quantize(CENT, ROUND_HALF_UP)
        lines.append({"sku": sku, "amount": amount})
        subtotal += amount
    shipping = SHIPPING_FEE
    if subtotal >= FREE_SHIPPING_THRESHOLD:
        shipping = Decimal("0.00")
    return {"lines": lines, "shipping": shipping, "total": subtotal + shipping}


def _build_quote(cart, apply_discount):
    lines = [
        {
            "sku": sku,
            "amount": apply_discount(PRICES[sku] * quantity)
            if quantity >= BULK_QUANTITY
            else PRICES[sku] * quantity,
        }
        for sku, quantity in cart.items()
    ]
    subtotal = sum(line["amount"] for line in lines)
    shipping = Decimal("0.00") if subtotal >= FREE_SHIPPING_THRESHOLD else SHIPPING_FEE
    return {"lines": lines, "shipping": shipping, "total": subtotal + shipping}


def quote_m1(cart):
    """The first rewrite. Contains a bug: `round` rounds half to even, not half up."""
    return _build_quote(cart, lambda amount: round(amount * Decimal("0.9"), 2))


def quote_m2(cart):
    return _build_quote(
        cart, lambda amount: (amount * Decimal("0.9")).quantize(CENT, ROUND_HALF_UP)
    )


def create_sample_carts():
    return [{"tea": tea, "mug": mug} for tea in range(1, 21) for mug in range(1, 6)]
