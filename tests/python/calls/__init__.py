"""One small call of every operator, for the tests that hold for all of them."""

from calls import bits, foreach, mhc, quant, search, sparse

PLAIN = [*mhc.CALLS, *quant.CALLS, *bits.CALLS, *search.CALLS, *foreach.CALLS]
"""Those that take and return plain arrays, and so are also in torch.ops."""

SPARSE = sparse.ROUND_TRIP

NEVER_WAITING = [*PLAIN, *sparse.CALLS]

EVERY = [*NEVER_WAITING, sparse.SOLVE, search.RADIUS]

CONTRACTS = {
    name: contract
    for family in (bits, foreach, mhc, quant, search, sparse)
    for name, contract in family.CONTRACTS.items()
}
"""What each public function must accept, by the function's name."""
