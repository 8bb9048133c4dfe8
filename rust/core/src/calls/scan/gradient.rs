//! The gradient of a scan: a scan the other way, each turn of which runs the body again and pulls
//! back through it. It carries the cotangents of the carried floats, and the sums of those of the
//! constants.
//!
//! A recurrent layer spends its time on *products*: matmuls by a weight that all turns share. Their
//! results are saved, and not computed again. A weight's gradient is one matmul after the loop.

use burnish_ir::{KernelOp, Precision, Prim, Result, Size, View, examples};

use super::{Scan, Turns};
use crate::autodiff::{self, MultiVjp};
use crate::calls::{Body, typed};
use crate::graph::{Graph, Node, NodeOp};
use crate::ops::{matrix_product, matrix_transpose};
use crate::{Value, ops};

/// Saved products take at most this many times the memory of the carried values.
const MAX_SAVED: usize = 8;

fn precision(node: &Node) -> Option<Precision> {
    if let Some(KernelOp::Matmul(how)) = node.kernel() {
        Some(how.precision.of_gradient())
    } else {
        None
    }
}

/// Adds the nodes of `graph` to `flat`, with each composite as its definition, and gives the outputs.
fn open(graph: &Graph, inputs: Option<&[usize]>, flat: &mut Graph) -> Vec<usize> {
    let first_constant = flat.constants.len();
    flat.constants.extend_from_slice(&graph.constants);
    // The new nodes of each node's results, and whether that was a composite.
    let mut made: Vec<(Vec<usize>, bool)> = Vec::new();
    for node in &graph.nodes {
        let operands: Vec<usize> = node.inputs.iter().map(|&input| made[input].0[0]).collect();
        let mut one = |op| (vec![flat.push(node.remade(op, &operands))], false);
        made.push(match node.op {
            NodeOp::Input(at) if let Some(inputs) = inputs => (vec![inputs[at]], false),
            NodeOp::Constant(at) => one(NodeOp::Constant(first_constant + at)),
            NodeOp::Result(at) if let (results, true) = &made[node.inputs[0]] => {
                (vec![results[at]], false)
            }
            NodeOp::Call(ref call) if call.label().is_some() => {
                let definition = call.graphs().next().expect("a composite has one");
                (open(definition, Some(&operands), flat), true)
            }
            ref op => one(op.clone()),
        });
    }
    graph.outputs.iter().map(|&output| made[output].0[0]).collect()
}

impl Scan {
    /// The same scan, in whose body a layer's matmul shows.
    pub(super) fn opened(&self) -> Scan {
        let Body { graph, inputs, counters, carried, .. } = &self.body;
        let mut flat = Graph { inputs: graph.inputs.clone(), ..Graph::default() };
        flat.outputs = open(graph, None, &mut flat);
        Scan { body: Body::new(flat, inputs.clone(), counters.clone(), *carried), ..*self }
    }

    /// Whether each node is a constant of the loop, or a view or a cast of one.
    fn weights(&self) -> Vec<bool> {
        let mut is_weight = Vec::new();
        for node in &self.body.graph.nodes {
            is_weight.push(match node.op {
                NodeOp::Input(at) => at >= self.turns.sequences().end,
                NodeOp::Prim(Prim::View(_) | Prim::Cast) => is_weight[node.inputs[0]],
                _ => false,
            });
        }
        is_weight
    }

    /// Whether a node is a product.
    fn is_product(&self) -> impl Fn(usize) -> bool {
        let (nodes, is_weight) = (&self.body.graph.nodes, self.weights());
        move |at| {
            let node = &nodes[at];
            precision(node).is_some() && node.shape.len() == 2 && is_weight[node.inputs[1]]
        }
    }

    /// The body with only these nodes as its outputs.
    fn giving(&self, outputs: Vec<usize>) -> Graph {
        Graph { outputs, ..(*self.body.graph).clone() }.pruned()
    }

    /// The same scan, whose further outputs are the products and then the carried values of each
    /// turn. Only its own results are given.
    pub(super) fn saving(&self, inputs: &[Value]) -> Result<Vec<Value>> {
        let (graph, carries) = (&self.body.graph, self.turns.carries);
        let len = |sizes: &[Size]| examples(sizes).iter().product::<usize>();
        let carried: usize = inputs[..carries].iter().map(|x| len(x.sizes())).sum();
        let mut room = Some(carried.saturating_mul(MAX_SAVED));
        let fits = |&at: &usize| {
            room = room.and_then(|room| room.checked_sub(len(&graph.nodes[at].shape)));
            room.is_some()
        };
        let is_product = self.is_product();
        let products: Vec<usize> =
            (0..graph.nodes.len()).filter(|&at| is_product(at)).take_while(fits).collect();
        let with_products = self.giving([&graph.outputs[..], &products].concat());
        // A number stands for a carry that is only written to, whose every version would be kept.
        let reads = self.body.reads();
        let turn = |given: &[Value]| {
            let saved =
                |(x, &is_read): (&Value, _)| if is_read { x.clone() } else { typed(x, &[]) };
            let saved = given[..carries].iter().zip(&reads).map(saved);
            Ok(with_products.apply(given)?.into_iter().chain(saved).collect())
        };
        let saved = Some(products.len());
        let mut results = self.turns.traced(inputs, &self.body.counters, saved, turn)?;
        results.truncate(self.body.outputs.len());
        Ok(results)
    }

    /// The gradients by the `wanted` inputs that reach them through `products`, given the left
    /// factor and the cotangent of each, in every turn.
    fn through_weights(
        &self,
        (inputs, wanted): (&[Value], &[bool]),
        products: &[usize],
        stacks: &[Value],
    ) -> Result<Vec<Value>> {
        let nodes = &self.body.graph.nodes;
        let cotangent = |(&at, [left, cotangent]): (&usize, &[Value; 2])| {
            let (weight, how) = (&nodes[nodes[at].inputs[1]], precision(&nodes[at]));
            let how = how.expect("it is a matmul");
            let (left, cotangent) = (left.fold_into(0)?, cotangent.fold_into(0)?);
            // A layer's weight comes transposed. Its gradient then has to be, to lie as it does.
            match weight.prim() {
                Some(Prim::View(View::Permute(_))) => {
                    matrix_transpose(&matrix_product(&matrix_transpose(&cotangent)?, &left, how)?)
                }
                _ => matrix_product(&matrix_transpose(&left)?, &cotangent, how),
            }
            .map(Some)
        };
        let cotangents = products.iter().zip(stacks.as_chunks().0).map(cotangent);
        let weights = self.giving(products.iter().map(|&at| nodes[at].inputs[1]).collect());
        autodiff::pull(inputs, wanted, &cotangents.collect::<Result<Vec<_>>>()?, |inputs| {
            weights.apply(inputs)
        })
    }
}

impl MultiVjp for Scan {
    fn pull_back(
        &self,
        inputs: &[Value],
        outputs: &[Value],
        cotangents: &[Option<Value>],
        wanted: &[bool],
    ) -> Result<Vec<Option<Value>>> {
        let (graph, carries, sequences) =
            (&self.body.graph, self.turns.carries, self.turns.sequences());
        let floats: Vec<usize> = (0..carries).filter(|&at| inputs[at].dtype.is_float()).collect();
        let sliced: Vec<usize> = sequences.clone().filter(|&at| wanted[at]).collect();
        let seeded: Vec<usize> =
            (carries..outputs.len()).filter(|&at| cotangents[at].is_some()).collect();
        let cotangent =
            |&at: &usize| cotangents[at].clone().unwrap_or_else(|| ops::zeros_like(&outputs[at]));
        let first_carry = outputs.len() - carries;
        let saved = first_carry - self.saved_products.expect("it has been recorded")..first_carry;
        let is_product = self.is_product();
        let saved: Vec<usize> = saved.filter(|&at| is_product(graph.outputs[at])).collect();
        let products: Vec<usize> = saved.iter().map(|&at| graph.outputs[at]).collect();

        // The constants whose gradients pass through those weights, and those that have other ways.
        let inputs_of = |graph: Graph| {
            let mut is_read = vec![false; inputs.len()];
            for node in &graph.nodes {
                if let NodeOp::Input(at) = node.op {
                    is_read[at] = wanted[at] && at >= sequences.end;
                }
            }
            is_read
        };
        let weights = products.iter().map(|&at| graph.nodes[at].inputs[1]);
        let is_hoisted = inputs_of(self.giving(weights.collect()));
        let mut rest = (**graph).clone();
        products.iter().for_each(|&at| rest.nodes[at].inputs.truncate(1));
        let is_summed = inputs_of(rest.pruned());
        let summed: Vec<usize> = (0..inputs.len()).filter(|&at| is_summed[at]).collect();
        let stacks_factors = is_hoisted.contains(&true);

        let mut given: Vec<Value> = floats.iter().map(cotangent).collect();
        // Sums of 16-bit floats are kept in float32, where small terms still count.
        let wide_zeros = |x: &Value| Value::zeros(x.sizes(), x.dtype.widened(), x.device);
        given.extend(summed.iter().map(|&at| wide_zeros(&inputs[at])));
        let turns = Turns {
            carries: given.len(),
            sequences: seeded.len() + saved.len() + sequences.end,
            reverse: !self.turns.reverse,
            ..self.turns
        };
        given.extend(seeded.iter().map(cotangent));
        given.extend(saved.iter().map(|&at| outputs[at].clone()));
        given.extend_from_slice(&outputs[first_carry..]);
        given.extend_from_slice(&inputs[carries..]);

        let results = turns.traced(&given, &[], None, |given| {
            let (carried, rest) = given.split_at(floats.len());
            let (sums, rest) = rest.split_at(summed.len());
            let (seeds, rest) = rest.split_at(seeded.len());
            let (known, rest) = rest.split_at(saved.len());
            let restored = |(saved, like): (&Value, &Value)| match saved.same_type(like) {
                true => saved.clone(),
                false => like.clone(),
            };
            let own = rest.iter().zip(&self.body.inputs).map(restored);
            let all: Vec<Value> = known.iter().cloned().chain(own).collect();
            let mut cotangents = vec![None; outputs.len()];
            for (&at, cotangent) in floats.iter().zip(carried).chain(seeded.iter().zip(seeds)) {
                cotangents[at] = Some(cotangent.clone());
            }
            let is_wanted = |at: usize| {
                floats.contains(&at) || (sequences.contains(&at) && wanted[at]) || is_summed[at]
            };
            let is_wanted = known.iter().map(|_| true).chain((0..inputs.len()).map(is_wanted));
            let mut lefts = known.to_vec();
            let turn = |all: &[Value]| {
                let (known, inputs) = all.split_at(known.len());
                graph.apply_with(inputs, |node, factors| {
                    let Some(at) = products.iter().position(|&it| it == node) else {
                        return Ok(None);
                    };
                    // It has the saved elements, and passes its cotangent to them and to the left.
                    let [left, weight] =
                        [0, 1].map(|at| Value { history: None, ..factors[at].clone() });
                    let how = precision(&graph.nodes[node]).expect("it is a matmul");
                    let history =
                        matrix_product(factors[0], &weight, how)?.add(&known[at])?.history;
                    lefts[at] = left;
                    Ok(Some(Value { history, ..known[at].clone() }))
                })
            };
            let is_wanted: Vec<bool> = is_wanted.collect();
            let gradients = autodiff::pull_onto(sums, &all, &is_wanted, &cotangents, turn)?;
            let (by_products, rest) = gradients.split_at(known.len());
            let (carried, rest) = rest.split_at(floats.len());
            let (slices, sums) = rest.split_at(sliced.len());
            let factors = lefts.into_iter().zip(by_products).filter(|_| stacks_factors);
            let factors: Vec<Value> = factors.flat_map(|(a, g)| [a, g.clone()]).collect();
            Ok([carried, sums, slices, &factors].concat())
        })?;

        let (own, stacks) = results.split_at(floats.len() + summed.len() + sliced.len());
        let mut gradients: Vec<Option<Value>> = vec![None; inputs.len()];
        for (&at, gradient) in floats.iter().chain(&summed).chain(&sliced).zip(own) {
            gradients[at] = Some(gradient.clone());
        }
        if stacks_factors {
            let found = self.through_weights((inputs, &is_hoisted), &products, stacks)?;
            for (at, term) in (0..inputs.len()).filter(|&at| is_hoisted[at]).zip(found) {
                gradients[at] =
                    Some(gradients[at].take().map_or(Ok(term.clone()), |it| it.add(&term))?);
            }
        }
        let narrowed = |(gradient, x): (Option<Value>, &Value)| gradient.map(|it| it.cast(x.dtype));
        gradients.into_iter().zip(inputs).map(|it| narrowed(it).transpose()).collect()
    }
}
