"""Small random schemas, and values that come near to fitting them."""

KEYS = ("a", "b", "x-c")
STRINGS = ["", "a", "ab", "abcd", "x-1", '"', 'a"b', "a\nb", "\\", "é<", "it's", "a@b.co", "s3://a"]
NUMBERS = [-12, -1.5, -1, 0, 0.25, 1, 2, 2.5, 3, 10, 99.75, 100, 120]
PATTERNS = ["^a", "b$", "^[a-z]+$", "^.{1,3}$", r"\S", '^[^"]*$', r"^(a|x-\d)$", r"a\nb", "^$|é"]


def schema(rng, depth=2):
    def some(**options):
        return {key: rng.choice(values) for key, values in options.items() if rng.random() < 0.35}

    def below():
        return schema(rng, depth - 1)

    def keys():
        return sorted(rng.sample(KEYS, rng.randint(0, 2)))

    def plain_object():
        properties = {key: below() for key in keys()}
        rest = {"additionalProperties": rng.choice([False, False, True, below()])}
        required = [key for key in properties if rng.random() < 0.6]
        return {"type": "object", "properties": properties, "required": required, **rest}

    kinds = ["string", "number", "enum"] + ["object", "object", "array", "oneOf", "anyOf"] * depth
    match rng.choice(kinds):
        case "string":
            rules = some(minLength=[1, 2], maxLength=[2, 3, 9], pattern=PATTERNS)
            return {"type": "string", **(rules or some(format=["email", "uri-reference", "sku"]))}
        case "number":
            bounds = some(minimum=NUMBERS[:7], exclusiveMaximum=NUMBERS[6:], multipleOf=[1, 3, 0.5])
            return {"type": rng.choice(["integer", "number", ["number", "null"]]), **bounds}
        case "enum":
            return {"enum": rng.sample(["a", "ab", 1, None, True, [1, 2], {"a": 1}], 2)}
        case "array":
            counts = some(minItems=[1, 2], maxItems=[2, 3], prefixItems=[[below(), below()]])
            return {"type": "array", "items": below(), **counts}
        case "object":
            rules = some(
                patternProperties=[{"^x-": below()}, {"a": below(), "^.$": below()}],
                propertyNames=[{"maxLength": 1}, {"enum": ["a", "b"]}],
                minProperties=[1, 2],
                maxProperties=[1, 2],
                dependentRequired=[{"a": ["b"]}],
                oneOf=[[{"required": keys()}, {"required": keys()}]],
                allOf=[[plain_object()]],
                **{"not": [{"required": ["a", "b"]}, plain_object()]},
            )
            return plain_object() | dict(rng.sample([*rules.items()], min(len(rules), 2)))
        case combiner:
            return {combiner: [rng.choice([plain_object, plain_object, below])() for _ in "abc"]}


def value(rng, node):
    if not isinstance(node, dict) or rng.random() < 0.05:
        return rng.choice([*STRINGS, *NUMBERS, None, True, [], {}])
    if "enum" in node:
        return rng.choice(node["enum"])
    match node.get("type"):
        case None:
            return value(rng, rng.choice(node.get("oneOf") or node["anyOf"]))
        case "string":
            return rng.choice(STRINGS)
        case "array":
            items = [*node.get("prefixItems", ()), *[node["items"]] * 3]
            return [value(rng, item) for item in items[: rng.randint(0, 3)]]
        case "object":
            named, others = node["properties"], node["additionalProperties"]
            keys = [key for key in KEYS if rng.random() < (0.75 if key in named else 0.25)]
            return {key: value(rng, named.get(key, others)) for key in keys}
    return rng.choice(NUMBERS)
