"""The intermediate forms: tensor graphs, scalar expressions and the operator table that both use."""
