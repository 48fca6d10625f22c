"""Ten small real jobs that show whether a model can use Anvil's tools."""
