"""A simulator of SGLang's HTTP contract: engines and both routers, without torch or a model."""
