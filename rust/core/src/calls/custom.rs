//! Functions that bring their own derivative.

use std::fmt;
use std::sync::Arc;

use burnish_ir::{Result, Size, bail};
use parking_lot::Mutex;

use super::tracer::Tracer;
use super::{Body, Call, CallKind, Callee};
use crate::autodiff::{self, MultiVjp};
use crate::{Value, batch, ops, scope};

pub trait Rule: Send + Sync {
    /// The results, where no gradient is needed.
    fn primal(&self, args: &[Value]) -> Result<Vec<Value>>;

    fn forward(&self, args: &[Value]) -> Result<Forward>;

    /// Whether it is the user's own code, which may do something else each time.
    fn is_users(&self) -> bool {
        false
    }
}

/// From the residuals, a cotangent for each result and which arguments are wanted, to the cotangent
/// of each argument. `None` stands for zeros.
pub type Backward =
    Arc<dyn Fn(&[Value], &[Value], &[bool]) -> Result<Vec<Option<Value>>> + Send + Sync>;

pub struct Forward {
    pub outputs: Vec<Value>,
    pub residuals: Vec<Value>,
    pub backward: Backward,
}

/// Calls `rule`. The innermost transform on `args` deals with it, and leaves the rest to the others.
pub fn custom(rule: Arc<dyn Rule>, args: &[Value]) -> Result<Vec<Value>> {
    if !scope::in_body() && !args.iter().any(autodiff::is_tracked) {
        return rule.primal(args);
    }
    args.iter().try_for_each(autodiff::refuse_complex)?;
    let args = scope::adopt(args);
    if let Some(&tape) = autodiff::recording_tapes(&args.iter().collect::<Vec<_>>()).last() {
        return differentiate(&*rule, &args, tape);
    }
    if let Some(lanes) = batch::innermost(args.iter())? {
        let (all, batched) = lanes.split_all(&args);
        let mapped = Arc::new(Mapped { rule, size: lanes.size, batched });
        let outputs = lanes.suspended(|| custom(mapped, &all))?;
        return Ok(outputs.into_iter().map(|all| lanes.example(all)).collect());
    }
    // A body may be differentiated later, so it keeps the rule.
    let closed = Tracer::new(&args).branch(|args| rule.primal(args))?.finish(None, &[])?;
    if closed.writes_state() {
        bail!(
            Trace,
            "inside scan, cond, while_loop or checkpoint, a custom_vjp cannot draw random numbers or \
             assign to tensors from outside; do that around it"
        );
    }
    closed.call(&[], &args, |[body]| {
        let results = body.outputs.clone();
        Call::new(Kept(Arc::new(Recorded { rule, arguments: args.len(), body })), results)
    })
}

/// The elements of `value`, with the gradient of `like`.
pub(crate) fn straight_through(value: &Value, like: &Value) -> Result<Value> {
    struct StraightThrough;

    impl Rule for StraightThrough {
        fn primal(&self, args: &[Value]) -> Result<Vec<Value>> {
            Ok(vec![args[0].stop_gradient()])
        }

        fn forward(&self, args: &[Value]) -> Result<Forward> {
            let backward =
                |_: &[Value], given: &[Value], _: &[bool]| Ok(vec![None, Some(given[0].clone())]);
            let outputs = custom(Arc::new(StraightThrough), args)?;
            Ok(Forward { outputs, residuals: Vec::new(), backward: Arc::new(backward) })
        }
    }
    Ok(custom(Arc::new(StraightThrough), &[value.clone(), like.clone()])?.swap_remove(0))
}

fn differentiate(rule: &dyn Rule, args: &[Value], tape: u64) -> Result<Vec<Value>> {
    let beneath = |arg: &Value| {
        scope::with(|context| autodiff::restrict(context, arg.clone(), |t| t != tape))
    };
    let Forward { outputs, residuals, backward } =
        rule.forward(&args.iter().map(beneath).collect::<Vec<_>>())?;
    let outputs = scope::adopt(&outputs);
    outputs.iter().try_for_each(autodiff::refuse_complex)?;
    if outputs.iter().any(|y| batch::level_of(y) > Some(tape) || autodiff::is_on(y, |t| t > tape)) {
        return Err(closes_over());
    }
    let derivative = Arc::new(Derivative { residuals: residuals.into(), backward });
    Ok(autodiff::record_multi_vjp(&[tape], derivative, &args.iter().collect::<Vec<_>>(), outputs))
}

fn closes_over() -> burnish_ir::Error {
    burnish_ir::error!(
        Trace,
        "a custom_vjp uses a tensor from outside that is being differentiated or batched; pass it \
         as an argument"
    )
}

struct Derivative {
    residuals: Mutex<Vec<Value>>,
    backward: Backward,
}

impl MultiVjp for Derivative {
    fn pull_back(
        &self,
        inputs: &[Value],
        outputs: &[Value],
        cotangents: &[Option<Value>],
        wanted: &[bool],
    ) -> Result<Vec<Option<Value>>> {
        let filled = |(given, y): (&Option<Value>, &Value)| {
            given.clone().unwrap_or_else(|| ops::zeros_like(y))
        };
        let cotangents: Vec<Value> = cotangents.iter().zip(outputs).map(filled).collect();
        let residuals = self.residuals.lock().clone();
        let gradients = (self.backward)(&residuals, &cotangents, wanted)?;
        let checked = |(at, gradient): (usize, Option<Value>)| match gradient.filter(|_| wanted[at])
        {
            Some(gradient) => check_gradient(at, &inputs[at], &gradient).map(Some),
            None => Ok(None),
        };
        gradients.into_iter().enumerate().map(checked).collect()
    }

    fn residuals(&self) -> Option<&Mutex<Vec<Value>>> {
        Some(&self.residuals)
    }
}

fn check_gradient(at: usize, input: &Value, gradient: &Value) -> Result<Value> {
    if gradient.sizes() != input.sizes() {
        bail!(
            Shape,
            "the backward function of a custom_vjp gave {gradient} for tensor {at} of its \
             arguments, which is {input}";
            expected = input.sizes(), got = gradient.sizes()
        );
    }
    ops::storable(gradient.into(), input, input.sizes())
}

/// A rule for whole batches.
struct Mapped {
    rule: Arc<dyn Rule>,
    size: Size,
    batched: Vec<bool>,
}

impl Rule for Mapped {
    fn is_users(&self) -> bool {
        self.rule.is_users()
    }

    fn primal(&self, args: &[Value]) -> Result<Vec<Value>> {
        batch::open(self.size, |lanes| {
            let outputs = self.rule.primal(&lanes.examples(args, &self.batched))?;
            outputs.iter().map(|output| lanes.whole(output)).collect()
        })
    }

    fn forward(&self, args: &[Value]) -> Result<Forward> {
        let (size, batched) = (self.size, self.batched.clone());
        batch::open(size, |lanes| {
            let Forward { outputs, residuals, backward } =
                self.rule.forward(&lanes.examples(args, &batched))?;
            let outputs =
                outputs.iter().map(|output| lanes.whole(output)).collect::<Result<_>>()?;
            let (residuals, varying) = lanes.split_all(&scope::adopt(&residuals));
            let backward = move |residuals: &[Value], cotangents: &[Value], wanted: &[bool]| {
                batch::open(size, |lanes| {
                    let cotangents = lanes.examples(cotangents, &vec![true; cotangents.len()]);
                    let gradients =
                        backward(&lanes.examples(residuals, &varying), &cotangents, wanted)?;
                    // An argument that all examples share gets the sum of their cotangents.
                    let finish = |gradient: Value, batched: bool| match lanes.whole(&gradient)? {
                        all if batched => Ok(all),
                        all => all.total([0].into_iter().collect())?.reshape(gradient.sizes()),
                    };
                    let pairs = gradients.into_iter().zip(&batched);
                    pairs.map(|(g, &batched)| g.map(|g| finish(g, batched)).transpose()).collect()
                })
            };
            Ok(Forward { outputs, residuals, backward: Arc::new(backward) })
        })
    }
}

/// A rule whose function has been traced. What that captured follows its own `arguments`.
struct Recorded {
    rule: Arc<dyn Rule>,
    arguments: usize,
    body: Body,
}

impl Rule for Recorded {
    fn is_users(&self) -> bool {
        self.rule.is_users()
    }

    fn primal(&self, args: &[Value]) -> Result<Vec<Value>> {
        self.body.apply(args)
    }

    fn forward(&self, args: &[Value]) -> Result<Forward> {
        let (count, forward) = (self.arguments, self.rule.forward(&args[..self.arguments])?);
        let own = forward.backward;
        let backward = move |residuals: &[Value], cotangents: &[Value], wanted: &[bool]| {
            if wanted[count..].contains(&true) {
                return Err(closes_over());
            }
            own(residuals, cotangents, &wanted[..count])
        };
        Ok(Forward { backward: Arc::new(backward), ..forward })
    }
}

/// A custom function in a body. Under any transform it is called anew, so it needs no rules.
struct Kept(Arc<Recorded>);

impl Callee for Kept {
    fn kind(&self) -> CallKind {
        CallKind::Body
    }

    fn instead(&self, inputs: &[Value], is_recorded: bool) -> Result<Option<Vec<Value>>> {
        let is_batched = inputs.iter().any(|input| batch::level_of(input).is_some());
        (is_recorded || is_batched).then(|| custom(self.0.clone(), inputs)).transpose()
    }

    fn run(&self, mut inputs: Vec<Value>, _: &[Value]) -> Result<Vec<Value>> {
        self.0.body.run(&mut inputs)
    }

    fn batch(&self, _: Size, _: &[Value], _: &[bool]) -> Result<Vec<Value>> {
        unreachable!("`instead` takes batched inputs")
    }

    fn is_users_rule(&self) -> bool {
        self.0.is_users()
    }

    fn is_transparent(&self) -> bool {
        false
    }

    fn inlined(&self) -> Option<&Body> {
        Some(&self.0.body)
    }

    fn bodies(&self) -> &[Body] {
        std::slice::from_ref(&self.0.body)
    }

    fn with_bodies(&self, bodies: Vec<Body>) -> Arc<dyn Callee> {
        Arc::new(Kept(Arc::new(Recorded {
            rule: self.0.rule.clone(),
            body: super::only(bodies),
            ..*self.0
        })))
    }
}

impl MultiVjp for Kept {
    fn pull_back(
        &self,
        _: &[Value],
        _: &[Value],
        _: &[Option<Value>],
        _: &[bool],
    ) -> Result<Vec<Option<Value>>> {
        unreachable!("`instead` takes recorded inputs")
    }
}

impl fmt::Display for Kept {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "custom_vjp{}", self.0.body)
    }
}
