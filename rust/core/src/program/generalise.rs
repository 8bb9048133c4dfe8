//! One description for any batch size, from traces at several.
//!
//! Tracing knows only fixed sizes. So the traces are compared number by number, and each number
//! that differs is replaced by a formula that gives it in all of them. There are always more traces
//! than a formula has coefficients.

use burnish_ir::{DType, Error, Number, Result, Scalar, error};
use serde_json::{Map, Value as Json, json};

use super::schema::{Description, Fill, polynomial};

/// The powers that counts are raised to in means and in scales.
const POWERS: [f64; 4] = [1.0, -1.0, 0.5, -0.5];
/// How many floats away a formula's value may be. Its coefficients come from rounded numbers.
const ULPS: u64 = 2;

pub(super) fn depends_on_batch(how: impl std::fmt::Display) -> Error {
    error!(
        Trace,
        "the function depends on the batch size in a way that a file cannot hold: {how}; export \
         with dynamic_batch=False, or name the inputs that have a batch axis there"
    )
}

/// `traces` are in the order of their batch sizes, and there are at least four.
pub(super) fn generalise(traces: &[(usize, Description)]) -> Result<Description> {
    let batches: Vec<usize> = traces.iter().map(|(batch, _)| *batch).collect();
    let trees: Vec<Json> = traces.iter().map(|(_, description)| json!(description)).collect();
    let merged = merge(&batches, &trees.iter().collect::<Vec<_>>(), &Map::new(), "graph")?;
    serde_json::from_value(merged)
        .map_err(|_| depends_on_batch("it decides an axis, a step or a window"))
}

/// `node` is the innermost node that holds the trees, under `key`.
fn merge(batches: &[usize], trees: &[&Json], node: &Map<String, Json>, key: &str) -> Result<Json> {
    let first = trees[0];
    if trees.iter().all(|&tree| tree == first) {
        return Ok(first.clone());
    }
    let merged = match first {
        Json::Object(fields) if trees.iter().all(|tree| tree["op"] == first["op"]) => {
            let node = if fields.contains_key("op") { fields } else { node };
            let field = |key: &String| {
                let trees: Vec<_> = trees.iter().map(|tree| &tree[key]).collect();
                Ok((key.clone(), merge(batches, &trees, node, key)?))
            };
            Some(Json::Object(fields.keys().map(field).collect::<Result<_>>()?))
        }
        Json::Array(items)
            if trees.iter().all(|tree| tree.as_array().is_some_and(|a| a.len() == items.len())) =>
        {
            let item = |at: usize| {
                merge(batches, &trees.iter().map(|tree| &tree[at]).collect::<Vec<_>>(), node, key)
            };
            Some(Json::Array((0..items.len()).map(item).collect::<Result<_>>()?))
        }
        Json::Number(number) if number.is_f64() => {
            let dtype = node.get("dtype").and_then(Json::as_str).and_then(DType::from_name);
            let values: Option<Vec<_>> = trees.iter().map(|tree| tree.as_f64()).collect();
            values.zip(dtype).and_then(|(values, dtype)| fit_floats(batches, &values, dtype))
        }
        Json::Number(_) if key != "inputs" && key != "outputs" => {
            let values: Option<Vec<_>> = trees.iter().map(|x| x.as_number()?.as_i128()).collect();
            values.and_then(|values| fit_integers(batches, &values))
        }
        _ => None,
    };
    merged.ok_or_else(|| {
        let seen = || {
            let each = batches.iter().zip(trees).map(|(batch, tree)| format!("{tree} for {batch}"));
            each.collect::<Vec<_>>().join(", ")
        };
        depends_on_batch(match (node.get("op").and_then(Json::as_str), key) {
            (Some("tensor"), _) => "it makes an array whose values or shape depend on it".into(),
            (Some(op), "shape") if first.is_number() => format!("a size of a {op} is {}", seen()),
            (Some("fill"), "value") => format!("a constant is {}", seen()),
            (Some(op), "starts") if first.is_number() => format!("a {op} starts at {}", seen()),
            _ => "it decides which operations there are".into(),
        })
    })
}

/// The polynomial with integer coefficients through the first three points, if there is one.
fn through(batches: &[usize], values: &[i128]) -> Option<Vec<i128>> {
    let [x0, x1, x2] = [0, 1, 2].map(|at| batches[at] as i128);
    let exactly = |a: i128, b: i128| (a % b == 0).then(|| a / b);
    let first = exactly(values[1] - values[0], x1 - x0)?;
    let c = exactly(exactly(values[2] - values[1], x2 - x1)? - first, x2 - x0)?;
    let b = first - c * (x0 + x1);
    let mut terms = vec![values[0] - x0 * (b + c * x0), b, c];
    while terms.pop_if(|term| *term == 0).is_some() {}
    terms.iter().all(|&term| i64::try_from(term).is_ok()).then_some(terms)
}

fn fit_integers(batches: &[usize], values: &[i128]) -> Option<Json> {
    let terms = through(batches, values)?;
    let holds = |(&batch, &value)| polynomial(&terms, batch) == Some(value);
    let narrow: Vec<i64> = terms.iter().map(|&term| term as i64).collect();
    batches.iter().zip(values).all(holds).then(|| json!({ "batch": narrow }))
}

fn fit_floats(batches: &[usize], values: &[f64], dtype: DType) -> Option<Json> {
    let holds = |formula: &Json| {
        let Ok(fill) = serde_json::from_value::<Fill>(formula.clone()) else { return false };
        batches.iter().zip(values).all(|(&batch, &value)| {
            let expected = Scalar::new(Number::Float(value), dtype).bits();
            fill.at(batch, dtype).is_ok_and(|got| got.bits().abs_diff(expected) <= ULPS)
        })
    };
    let candidates = |power: f64| {
        let bases: Vec<f64> = values.iter().map(|value| value.powf(power.recip())).collect();
        let (last, n) = (bases.len() - 1, |at: usize| batches[at] as f64);
        let whole: Vec<i128> = bases.iter().map(|base| (base.round() as i64).into()).collect();
        let counts = through(batches, &whole).map(|c| c.iter().map(|&c| c as f64).collect());
        let slope = (bases[last] - bases[0]) / (n(last) - n(0));
        let others = [
            vec![0.0, bases[last] / n(last)],
            vec![0.0, 0.0, bases[last] / n(last).powi(2)],
            vec![bases[0] - slope * n(0), slope],
        ];
        counts.into_iter().chain(others).map(move |terms: Vec<f64>| match power {
            1.0 => json!({ "batch": terms }),
            _ => json!({ "batch": terms, "power": power }),
        })
    };
    POWERS.into_iter().filter(|_| dtype.is_float()).flat_map(candidates).find(holds)
}
