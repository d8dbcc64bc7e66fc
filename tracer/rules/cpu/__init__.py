"""Operations that XLA:CPU runs poorly, where the better form depends on their neighbours."""
