//! Reading version 1 of the description, whose only free size is the batch, as today's.

use burnish_ir::{Result, bail, error};
use serde_json::{Map, Value as Json, json};

/// The steps of the formulas of one graph, whose only symbol is number 0.
#[derive(Default)]
struct Steps(Vec<Json>);

fn malformed() -> burnish_ir::Error {
    error!(Format, "its description is not one of version 1")
}

fn list(json: &Json) -> Result<&Vec<Json>> {
    json.as_array().ok_or_else(malformed)
}

pub(super) fn migrate(old: &Json) -> Result<Json> {
    let port = |port: &Json| {
        let size = |size: &Json| match &size["batch"] {
            Json::Null => size.clone(),
            terms => json!(if *terms == json!([0, 1]) { "batch" } else { "?" }),
        };
        let shape: Json = list(&port["shape"])?.iter().map(size).collect();
        Ok(json!({ "name": port["name"], "dtype": port["dtype"], "shape": shape }))
    };
    let [inputs, outputs] = ["inputs", "outputs"]
        .map(|key| list(&old[key])?.iter().map(port).collect::<Result<Json>>());
    let (inputs, outputs) = (inputs?, outputs?);
    let is_free = list(&inputs)?.iter().any(|port| port["shape"][0] == "batch");

    // A batch of 1 was refused, took the same graph, or had one of its own.
    let case = |graph: &Json, example: usize, relation: Option<&str>| {
        let mut steps = Steps::default();
        let graph = steps.graph(graph)?;
        let conditions = Vec::from_iter(relation.map(|it| json!([{ "size": 0 }, it, 1])));
        let (symbols, example) =
            if is_free { (json!(["batch"]), json!([example])) } else { (json!([]), json!([])) };
        let sizes = json!({ "symbols": symbols, "steps": steps.0, "conditions": conditions });
        Result::Ok(json!({ "sizes": sizes, "example": example, "graph": graph }))
    };
    let (graph, single) = (&old["graph"], &old["single"]);
    let cases = match (single.as_str(), &single["graph"]) {
        (Some("same"), _) => vec![case(graph, 2, None)?],
        (Some("refused"), _) if is_free => vec![case(graph, 2, Some("ne"))?],
        (None, own) if is_free => vec![case(graph, 2, Some("ne"))?, case(own, 1, Some("eq"))?],
        _ => bail!(Format, "it has no graph for its only batch size"),
    };
    let (returns, writes) = (&old["returns"], &old["writes"]);
    Ok(
        json!({ "inputs": inputs, "outputs": outputs, "returns": returns, "writes": writes, "cases": cases }),
    )
}

impl Steps {
    fn push(&mut self, function: &str, a: Json, b: Json) -> Json {
        let step = json!([function, a, b]);
        // The nodes near each other share a few polynomials.
        let known = self.0.iter().enumerate().rev().take(64).find(|(_, it)| **it == step);
        let at = known.map(|(at, _)| at).unwrap_or_else(|| {
            self.0.push(step);
            self.0.len() - 1
        });
        json!({ "size": 1 + at })
    }

    /// A number as it is, or a formula for `{"batch": coefficients, "power": p}`.
    fn size(&mut self, old: &Json) -> Result<Json> {
        let Some(terms) = old.get("batch") else { return Ok(old.clone()) };
        let mut terms = list(terms)?.iter().rev().cloned();
        let mut sum = terms.next().unwrap_or(json!(0));
        for term in terms {
            sum = if sum == 1 {
                json!({ "size": 0 })
            } else {
                self.push("mul", sum, json!({ "size": 0 }))
            };
            sum = if term == 0 { sum } else { self.push("add", sum, term) };
        }
        Ok(old.get("power").map_or(sum.clone(), |power| self.push("pow", sum, power.clone())))
    }

    fn sizes(&mut self, old: &Json) -> Result<Json> {
        list(old)?.iter().map(|size| self.size(size)).collect()
    }

    fn graph(&mut self, old: &Json) -> Result<Json> {
        let (mut nodes, mut places) = (Vec::new(), Vec::new());
        let renumbered = |positions: &Json, places: &[usize]| {
            let place = |at: &Json| Some(json!(places.get(at.as_u64()? as usize)?));
            list(positions)?.iter().map(place).collect::<Option<Json>>().ok_or_else(malformed)
        };
        for node in list(&old["nodes"])? {
            let (mut op, mut inputs) = (self.op(node)?, renumbered(&node["inputs"], &places)?);
            // Each result of attention was a node with the operands of all.
            if node["op"] == "attention" {
                let parts = ["output", "statistics", "query_grad", "key_grad", "value_grad"];
                let part = parts.iter().position(|&it| node["part"] == it).ok_or_else(malformed)?;
                let call = json!({ if part < 2 { "attention" } else { "attention_grad" }: op["attention"] });
                nodes.push(json!({ "op": call, "inputs": inputs, "dtype": "bool", "shape": [] }));
                (op, inputs) = (
                    json!({ "result": part.checked_sub(2).unwrap_or(part) }),
                    json!([nodes.len() - 1]),
                );
            }
            places.push(nodes.len());
            let shape = self.sizes(&node["shape"])?;
            nodes.push(
                json!({ "op": op, "inputs": inputs, "dtype": node["dtype"], "shape": shape }),
            );
        }
        Ok(json!({ "nodes": nodes, "outputs": renumbered(&old["outputs"], &places)? }))
    }

    fn op(&mut self, node: &Json) -> Result<Json> {
        let (name, fields) = node["op"].as_str().zip(node.as_object()).ok_or_else(malformed)?;
        let attributes = match name {
            "iota" | "select" | "cast" | "bitcast" | "reshape" | "broadcast" => {
                return Ok(json!(name));
            }
            "input" | "result" => node["index"].clone(),
            "tensor" => node["name"].clone(),
            "fill" => self.size(&node["value"])?,
            "unary" | "binary" => node["function"].clone(),
            "reduce" => json!([node["function"], node["axes"]]),
            "permute" => node["axes"].clone(),
            _ => {
                let attribute =
                    |(key, value): (&String, &Json)| self.attribute(key, value).transpose();
                Json::Object(fields.iter().filter_map(attribute).collect::<Result<Map<_, _>>>()?)
            }
        };
        Ok(json!({ name: attributes }))
    }

    fn attribute(&mut self, key: &str, old: &Json) -> Result<Option<(String, Json)>> {
        let (key, value) = match (key, old.as_str()) {
            ("op" | "inputs" | "dtype" | "shape" | "groups" | "part", _) => return Ok(None),
            ("body" | "if_true" | "if_false", _) => (key, self.graph(old)?),
            ("starts", _) => (key, self.sizes(old)?),
            ("length", _) => (key, self.size(old)?),
            ("tf32", _) => (
                "precision",
                json!(if old.as_bool().ok_or_else(malformed)? { "tf32" } else { "highest" }),
            ),
            ("check", _) => (
                "rule",
                json!({ "op": old["name"], "wraps": old["wraps"], "refusal": old["refusal"] }),
            ),
            ("kind", Some("pick")) => (key, json!("max")),
            ("kind", Some("unpick")) => (key, json!("max_grad")),
            ("kind", Some("unsum")) => (key, json!("sum_grad")),
            _ => (key, old.clone()),
        };
        Ok(Some((key.into(), value)))
    }
}
