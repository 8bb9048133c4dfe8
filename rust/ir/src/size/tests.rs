use super::*;

/// Runs `f` on symbols `a`, `b`, .. with these examples. Gives its results' formulas, and all formulas.
fn traced<const N: usize>(
    examples: [usize; N],
    f: impl FnOnce([Size; N]) -> Vec<Quantity>,
) -> (Vec<Formula>, Formulas) {
    let (mut symbols, mut names) = (Symbols::default(), 'a'..);
    let sizes = examples.map(|example| symbols.fresh(names.next().unwrap().into(), example));
    let results = symbols.open(|| f(sizes));
    let mut freezer = symbols.freezer();
    let results = results.into_iter().map(|it| freezer.formula(&mut symbols, it)).collect();
    (results, freezer.finish(&symbols))
}

fn text(f: impl FnOnce([Size; 2]) -> Size) -> String {
    let (results, formulas) = traced([6, 10], |sizes| vec![f(sizes).into()]);
    formulas.text(results[0])
}

fn conditions(f: impl FnOnce([Size; 2]) -> bool) -> Vec<String> {
    let (_, formulas) = traced([6, 10], |sizes| vec![Size::from(usize::from(f(sizes))).into()]);
    formulas.conditions.iter().map(|&it| formulas.condition_text(it)).collect()
}

#[test]
fn equal_expressions_have_one_form() {
    assert_eq!(text(|[a, b]| (a + 1) * b - b), "a * b");
    assert_eq!(text(|[a, b]| (a * b * 12 - a * 12) / (b * 4 - 4)), "3 * a");
    assert_eq!(text(|[a, _]| (a * 6 + 9) % 3), "0");
    assert_eq!(text(|[_, b]| ((b - 1) / 2 + 1 - 1) / 2), "(b + 3) // 4 - 1");
    assert_eq!(text(|[a, b]| (a * b).max(a).min(a * b + b)), "a * b");
    assert_eq!(text(|[a, _]| a.min(512).min(a)), "min(a, 512)");
}

#[test]
fn only_what_can_fail_becomes_a_condition() {
    assert!(conditions(|[a, b]| a > 0 && a * b >= b && a.min(b) <= a && a / 2 <= a).is_empty());
    assert_eq!(conditions(|[a, b]| a < b && a <= b && b != a), ["a < b"]);
    assert_eq!(conditions(|[a, _]| a.min(512) == a && a < 513), ["a <= 512"]);
    assert_eq!(conditions(|[a, _]| a % 3 == 0 && a / 3 * 3 == a), ["a % 3 == 0"]);
    assert_eq!(conditions(|[a, _]| a == 1), ["a != 1"]);
    assert!(conditions(|[a, b]| a.matches(b) || a.is(6)).is_empty());
}

#[test]
fn a_fixed_size_is_a_constant_from_then_on() {
    assert_eq!(text(|[a, b]| a * b + (a * 2).fixed()), "6 * b + 12");
}

#[test]
fn a_size_that_outlives_its_trace_is_its_example() {
    let mut kept = Size::ZERO;
    traced([7], |[a]| {
        kept = a - 9;
        Vec::new()
    });
    let (results, formulas) = traced([3], |[a]| vec![(a + kept).into()]);
    assert_eq!((kept.known(), formulas.text(results[0])), (Some(-2), "a - 2".into()));
}

#[test]
fn an_overflow_has_no_value() {
    let (results, formulas) = traced([2], |[a]| vec![(a * a * a * a).into(), (a - 5).into()]);
    let values = formulas.evaluate(&[Size::from(1 << 20)]).unwrap();
    assert!(values.size(results[0]).is_err());
    assert!(formulas.evaluate(&[Size::ONE]).unwrap().size(results[1]).is_err());
}

/// A seeded program of arithmetic and branches.
fn program(seed: u64, sizes: [Size; 3]) -> Vec<Quantity> {
    use Function::*;
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut below = |count: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % count
    };
    let mut made: Vec<Quantity> = sizes.map(Quantity::from).into();
    for _ in 0..14 {
        let (a, other, constant) = (made[below(made.len())], made[below(made.len())], below(9));
        let b = if below(2) == 0 { other } else { Size::new(constant as i64 - 2).into() };
        let functions = [Add, Sub, Sub, Mul, FloorDiv, FloorDiv, Rem, Min, Max, Div, Floor];
        let (function, relation) = (functions[below(functions.len())], below(16));
        let divides = matches!(function, FloorDiv | Rem | Div);
        made.push(match [Relation::Eq, Relation::Ne, Relation::Lt, Relation::Le].get(relation) {
            Some(&relation) => [a, b][usize::from(a.test(relation, b))],
            None if divides && b.test(Relation::Eq, Size::ZERO.into()) => a,
            None => a.apply(function, b).unwrap_or(a),
        });
    }
    made
}

#[test]
fn formulas_give_what_plain_arithmetic_does_wherever_the_conditions_hold() {
    let (mut held, mut broken) = (0, 0);
    for seed in 0..1500u64 {
        let examples = [1 + seed % 7, 1 + seed / 7 % 5, 1 + seed / 35 % 9].map(|n| n as usize);
        let (results, formulas) = traced(examples, |sizes| program(seed, sizes));
        assert!(formulas.check().is_ok() && formulas.evaluate(&examples.map(Size::from)).is_ok());
        for n in 0..120 {
            let sizes = [1 + n % 6, 1 + n / 6 % 5, 1 + n / 30 * 3].map(Size::from);
            let Ok(values) = formulas.evaluate(&sizes) else {
                broken += 1;
                continue;
            };
            for (&formula, expected) in results.iter().zip(program(seed, sizes)) {
                let found = values.quantity(formula).unwrap().example();
                assert_eq!(found, expected.example(), "seed {seed}: {}", formulas.text(formula));
            }
            held += 1;
        }
    }
    assert!(held > broken / 2 && broken > held / 20, "{held} held, and {broken} broke");
}
