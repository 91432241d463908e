//! Sparse and optional spaces, typed attributes, expressions and groups, against a float64 model.

use crate::futures::block_on;
use crate::model::{assert_best, Dice};
use crate::support::*;
use cgrt::Condition::*;
use cgrt::*;
use std::collections::{BTreeMap, BTreeSet};

const DIM: usize = 12;
const VOCABULARY: u64 = 300;
const IDS: u64 = 400;

#[derive(Clone)]
struct Row {
    cause: Vec<f32>,
    effect: Option<Vec<f32>>,
    terms: BTreeMap<u32, f32>,
    doc: u64,
    time: i64,
    rating: f64,
}

fn draw_row(dice: &mut Dice) -> Row {
    let term_count = dice.below(9);
    let mut term = |_| {
        (
            dice.below(VOCABULARY) as u32,
            dice.below(99) as f32 / 7.0 - 2.1,
        )
    };
    Row {
        terms: (0..term_count).map(&mut term).collect(),
        cause: random(DIM, dice.below(1 << 30)),
        effect: (dice.below(3) > 0).then(|| random(DIM, dice.below(1 << 30))),
        doc: dice.below(25),
        time: dice.below(21) as i64 - 10,
        rating: dice.below(13) as f64 / 2.0 - 3.0,
    }
}

/// Rows in the form that the library takes.
#[derive(Default)]
struct Batch {
    cause: Vec<f32>,
    effect: Vec<f32>,
    present: Vec<bool>,
    terms: Vec<u32>,
    weights: Vec<f32>,
    counts: Vec<usize>,
    docs: Vec<u64>,
    times: Vec<i64>,
    ratings: Vec<f64>,
}

impl Batch {
    fn new<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Self {
        let mut batch = Self::default();
        for row in rows {
            batch.cause.extend(&row.cause);
            batch
                .effect
                .extend(row.effect.as_deref().unwrap_or(&[f32::NAN; DIM]));
            batch.present.push(row.effect.is_some());
            batch.terms.extend(row.terms.keys());
            batch.weights.extend(row.terms.values());
            batch.counts.push(row.terms.len());
            batch.docs.push(row.doc);
            batch.times.push(row.time);
            batch.ratings.push(row.rating);
        }
        batch
    }

    fn ask<'a>(&'a self, query: Query<'a>, space: &'a str) -> Query<'a> {
        match space {
            "terms" => query.terms(space, &self.terms, &self.weights, &self.counts),
            _ => query.vectors(space, &self.cause),
        }
    }
}

/// The query's cause, or its terms, against a space. None if the row is no hit of that.
fn score(row: &Row, query: &Row, space: &str) -> Option<f64> {
    let shared = |(term, &weight)| Some(f64::from(weight) * f64::from(*row.terms.get(term)?));
    match space {
        "cause" => Some(cosines(&query.cause, &row.cause, DIM)[0]),
        "effect" => Some(dot(&query.cause, row.effect.as_ref()?)),
        _ => query.terms.iter().filter_map(shared).reduce(|a, b| a + b),
    }
}

const SPACES: [&str; 3] = ["cause", "effect", "terms"];

fn schema() -> Schema {
    Schema::default()
        .space(Space::new("cause", DIM))
        .space(Space::new("effect", DIM).metric(Metric::Dot).optional(true))
        .space(
            Space::new("terms", VOCABULARY as usize)
                .metric(Metric::Dot)
                .sparse(true),
        )
        .attribute("doc")
        .typed_attribute("time", AttributeType::I64)
        .typed_attribute("rating", AttributeType::F64)
}

#[derive(Default)]
struct Model(BTreeMap<u64, Row>);

impl Model {
    fn upsert(&mut self, index: &Index, ids: &[u64], dice: &mut Dice) -> Result<()> {
        let rows = Vec::from_iter(ids.iter().map(|_| draw_row(dice)));
        let batch = Batch::new(&rows);
        index.write(
            Transaction::upsert(ids)
                .vectors("cause", &batch.cause)
                .optional_vectors("effect", &batch.effect, &batch.present)
                .terms("terms", &batch.terms, &batch.weights, &batch.counts)
                .attribute("doc", &batch.docs)
                .typed_attribute("time", &batch.times)
                .typed_attribute("rating", &batch.ratings),
        )?;
        self.0.extend(ids.iter().copied().zip(rows));
        Ok(())
    }

    fn filled(rig: &Rig, dice: &mut Dice) -> Result<(Self, Index)> {
        let (mut model, index) = (Self::default(), Index::with_schema(&rig.gpu, &schema())?);
        model.upsert(&index, &Vec::from_iter(0..IDS), dice)?;
        Ok((model, index))
    }

    fn ids(&self, passes: impl Fn(&Row) -> bool) -> Vec<u64> {
        self.0
            .iter()
            .filter(|it| passes(it.1))
            .map(|it| *it.0)
            .collect()
    }

    fn ranking(&self, score: impl Fn(&Row) -> Option<f64>) -> Vec<(u64, f64)> {
        let mut ranking = Vec::from_iter(
            self.0
                .iter()
                .filter_map(|(&id, row)| Some((id, score(row)?))),
        );
        ranking.sort_by(|a, b| (b.1 as f32).partial_cmp(&(a.1 as f32)).unwrap());
        ranking
    }

    fn assert_is(&self, index: &Index) -> Result<()> {
        let (ids, all) = (self.ids(|_| true), Batch::new(self.0.values()));
        assert_eq!((&index.ids()?, index.schema()), (&ids, &schema()));
        let text = |values: &[f32]| format!("{values:?}");
        assert_eq!(text(&index.get_vectors("effect", &ids)?), text(&all.effect));
        let terms = index.get_terms("terms", &ids)?;
        assert_eq!(
            (terms.terms, terms.weights, terms.counts),
            (all.terms, all.weights, all.counts)
        );
        assert_eq!(index.get_typed_attribute::<i64>("time", &ids)?, all.times);
        assert_eq!(
            index.get_typed_attribute::<f64>("rating", &ids)?,
            all.ratings
        );
        Ok(())
    }
}

type Test = Box<dyn Fn(&Row) -> bool>;

fn draw_filter(dice: &mut Dice, depth: u64) -> (Filter<'static>, Test) {
    let Row {
        doc, time, rating, ..
    } = draw_row(dice);
    let kind = dice.below(if depth == 0 { 5 } else { 11 });
    let mut part = || draw_filter(dice, depth - 1);
    match kind {
        0 => (
            Filter::new("time", Less(time)),
            Box::new(move |it| it.time < time),
        ),
        1 => (
            Filter::new("rating", GreaterOrEqual(rating)),
            Box::new(move |it| it.rating >= rating),
        ),
        2 => (
            Filter::new("doc", NotEqual(doc)),
            Box::new(move |it| it.doc != doc),
        ),
        3 => (
            Filter::new("time", NotIn(&[-3, 0, 7])),
            Box::new(|it| ![-3, 0, 7].contains(&it.time)),
        ),
        4 => (
            Filter::new("rating", In(&[-1, 2])),
            Box::new(|it| [-1.0, 2.0].contains(&it.rating)),
        ),
        5 | 6 => {
            let (filter, test) = part();
            (!filter, Box::new(move |it| !test(it)))
        }
        _ => match (part(), part(), kind % 2) {
            ((a, in_a), (b, in_b), 0) => (a & b, Box::new(move |it| in_a(it) && in_b(it))),
            ((a, in_a), (b, in_b), _) => (a | b, Box::new(move |it| in_a(it) || in_b(it))),
        },
    }
}

fn check_queries(model: &Model, index: &Index, dice: &mut Dice) -> Result<()> {
    let (filter, passes) = draw_filter(dice, 3);
    let passing = model.ids(&passes);
    assert_eq!(
        (&index.ids_where(&filter)?, index.count_where(&filter)?),
        (&passing, passing.len())
    );
    let asked = draw_row(dice);
    let (batch, mut fusion) = (Batch::new([&asked]), Query::from(&filter).fuse_ranks(15));
    let mut fused = BTreeMap::new();
    for space in SPACES {
        let ranking = model.ranking(|row| score(row, &asked, space).filter(|_| passes(row)));
        let query = batch.ask(Query::from(&filter), space);
        assert_best(&index.query(&query, 10)?[0], &ranking, 10, 1.0);

        let mut docs = BTreeSet::new();
        let leaders = ranking.iter().filter(|it| docs.insert(model.0[&it.0].doc));
        let hits = block_on(index.query_async(&query.group_by("doc"), 6))?;
        assert_best(&hits[0], &Vec::from_iter(leaders.copied()), 6, 1.0);

        fusion = batch.ask(fusion, space);
        for (rank, (id, _)) in (1..=15).zip(ranking) {
            *fused.entry(id).or_insert(0.0) += 1.0 / f64::from(60 + rank);
        }
    }
    let mut fused = Vec::from_iter(fused);
    fused.sort_by(|a, b| (b.1 as f32).partial_cmp(&(a.1 as f32)).unwrap());
    assert_best(&index.query(&fusion, 10)?[0], &fused, 10, 1.0);
    Ok(())
}

#[test]
fn queries_match_the_model_through_writes_and_saved_changes() {
    on_each_backend(|rig| {
        let (dice, file) = (&mut Dice(28), ScratchFile::new("changes.index"));
        let (mut model, mut index) = Model::filled(rig, dice)?;
        for round in 0..24 {
            check_queries(&model, &index, dice)?;
            model.upsert(&index, &dice.ids(IDS, 5), dice)?;
            let ((filter, passes), among) = (draw_filter(dice, 2), dice.ids(IDS, 4));
            let count = model.0.len();
            model
                .0
                .retain(|id, row| !(among.contains(id) && passes(row)));
            let removal = Transaction::remove_where(Query::from(filter).among(&among));
            assert_eq!(index.write(removal)?, count - model.0.len());
            index.save_changes(&file.0)?;
            if round % 6 == 5 {
                index = Index::load(&rig.gpu, &file.0)?;
                model.assert_is(&index)?;
            }
        }
        index.save(&file.0)?;
        let before = std::fs::read(&file.0).unwrap();
        model.upsert(&index, &[0], dice)?;
        index.save_changes(&file.0)?;
        let appended = std::fs::read(&file.0).unwrap().len() - before.len();
        assert!((1..=8192).contains(&appended), "{appended}");
        model.assert_is(&Index::load(&rig.gpu, &file.0)?)
    });
}

#[test]
fn each_query_has_its_own_values_at_any_depth() {
    on_each_backend(|rig| {
        let dice = &mut Dice(1);
        let (model, index) = Model::filled(rig, dice)?;
        let asked = [(); 3].map(|()| draw_row(dice));
        let (times, docs): ([i32; 3], [&[u32]; 3]) = ([-8, 0, 9], [&[1, 2, 3], &[], &[24]]);
        let task = {
            let (batch, lists) = (Batch::new(&asked), docs.map(<[u32]>::to_vec));
            let conditions = Vec::from_iter(lists.iter().map(|list| NotIn(list)));
            let filter =
                !(Filter::each("time", &times.map(Greater)) & Filter::each("doc", &conditions));
            index.query_async(&batch.ask(filter.into(), "terms"), 10)
        };
        for (number, hits) in block_on(task)?.iter().enumerate() {
            let passes = |row: &Row| {
                row.time <= times[number].into() || docs[number].contains(&(row.doc as u32))
            };
            let ranking =
                model.ranking(|row| score(row, &asked[number], "terms").filter(|_| passes(row)));
            assert_best(hits, &ranking, 10, 1.0);
        }
        assert_eq!(index.count_where(Filter::all([]))?, IDS as usize);
        assert_eq!(index.count_where(Filter::any([]))?, 0);
        assert_eq!(
            index.ids_where(Query::default().among(&[9, IDS, 4, 7]).exclude(&[7]))?,
            [4, 9]
        );
        Ok(())
    });
}

#[test]
fn one_call_gives_the_scores_of_each_space() {
    on_each_backend(|rig| {
        let dice = &mut Dice(2);
        let (model, index) = Model::filled(rig, dice)?;
        let asked = [(); 2].map(|()| draw_row(dice));
        let (batch, ids) = (Batch::new(&asked), Vec::from_iter(IDS - 58..IDS + 2));
        let add_space = |query, space| batch.ask(query, space).weight(0.0);
        let query = SPACES.into_iter().fold(Query::default(), add_space);
        let (shared, own) = (
            index.score_each(&query, &ids)?,
            index.score_each_own(&query, &ids, 30)?,
        );
        for (number, space) in (0..2).flat_map(|number| SPACES.map(|space| (number, space))) {
            for (got, ids) in [(&shared, &ids[..]), (&own, &ids[30 * number..][..30])] {
                assert_eq!(got[number][space].len(), ids.len());
                for (&got, id) in got[number][space].iter().zip(ids) {
                    let miss = (space == "terms").then_some(0.0);
                    match model
                        .0
                        .get(id)
                        .and_then(|row| score(row, &asked[number], space).or(miss))
                    {
                        Some(want) => assert_close(&[got], &[want]),
                        None => assert!(got.is_nan()),
                    }
                }
            }
        }
        assert!(index.score_each(&query, &[])?[1]["terms"].is_empty());
        let faulty = Query::default().vectors("cause", &[f32::NAN; DIM]);
        assert_invalid(
            index.score_each(&faulty.weight(0.0), &[0]),
            "query 0 has a NaN",
        );
        Ok(())
    });
}

#[test]
fn stored_rows_search_another_space() {
    on_each_backend(|rig| {
        let (model, index) = Model::filled(rig, &mut Dice(3))?;
        let ids = Vec::from_iter(0..20);
        let lists = index.query(&Query::by_ids(&ids).space_from("effect", "cause"), 5)?;
        let linking = Query::default().space_from("effect", "cause");
        let graph = index.neighbour_graph(&linking, 5, |_, _| true)?;
        let backwards = Query::by_ids(&ids).space_from("cause", "effect");
        let causes = index.query(&backwards, 5)?;
        assert_eq!(block_on(index.query_async(&backwards, 5))?, causes);
        for (number, (&id, asked)) in model.0.iter().take(ids.len()).enumerate() {
            let mut ranking = model.ranking(|row| score(row, asked, "effect"));
            assert_best(&lists[number], &ranking, 5, 1.0);
            ranking.retain(|it| it.0 != id);
            assert_best(&graph[number].hits, &ranking, 5, 1.0);
            let ranking =
                model.ranking(|row| Some(cosines(asked.effect.as_ref()?, &row.cause, DIM)[0]));
            assert_best(&causes[number], &ranking, 5, 1.0);
        }
        assert!(causes.iter().any(Vec::is_empty));
        Ok(())
    });
}

#[test]
fn every_handle_sees_a_schema_grow_but_an_earlier_snapshot() {
    on_each_backend(|rig| {
        let index = Index::new(&rig.gpu, 2, Metric::Dot)?;
        index.add(&[1, 2], &[1.0, 0.0, 0.0, 1.0])?;
        let (clone, earlier, first) = (index.clone(), index.snapshot()?, index.schema());
        let image = Space::new("image", 3).optional(true);
        clone.add_space(image.clone())?;
        clone.add_attribute("seen", AttributeType::I64)?;
        let grown = first
            .clone()
            .space(image)
            .typed_attribute("seen", AttributeType::I64);
        assert_eq!(
            (index.schema(), index.snapshot()?.schema()),
            (&grown, &grown)
        );
        assert_eq!((earlier.schema(), first.spaces.len()), (first, 1));

        let change = Transaction::replace(&[2]).vectors("image", &[1.0, 0.0, 0.0]);
        index.write(change.typed_attribute("seen", &[-4]))?;
        let query = Query::default().vectors("image", &[2.0, 0.0, 0.0]);
        assert_eq!(index.query(&query, 5)?, [[Hit { id: 2, score: 1.0 }]]);
        assert_invalid(earlier.query(&query, 5), "no space \"image\"");
        assert_eq!(index.get_typed_attribute::<i32>("seen", &[1, 2])?, [0, -4]);
        index.add(&[3], &[5.0, 5.0])?;
        assert_eq!(index.search(&[1.0, 0.0], 1)?[0].id, 3);
        index.write(Transaction::replace(&[2]).optional_vectors("image", &[], &[false]))?;
        assert_eq!(index.query(&query, 5)?, [[]]);
        assert_invalid(index.add_space(Space::new("needed", 1)), "optional");
        assert_invalid(index.add_attribute("seen", AttributeType::U64), "seen");
        Ok(())
    });
}

#[test]
fn numbers_convert_by_value_or_not_at_all() {
    on_each_backend(|rig| {
        let (_, index) = Model::filled(rig, &mut Dice(4))?;
        let change = || Transaction::replace(&[0]);
        index.write(
            change()
                .attribute("rating", &[1 << 53])
                .typed_attribute("time", &[-9e18]),
        )?;
        assert_eq!(index.get_attribute("rating", &[0])?, [1 << 53]);
        assert_eq!(
            index.ids_where(Query::default().filter("rating", Greater(9)))?,
            [0]
        );
        assert_eq!(
            index.ids_where(Filter::new("time", Equal(-9 * 10i64.pow(18))))?,
            [0]
        );
        assert_invalid(index.get_attribute("time", &[0]), "which is no u64");
        for (refused, text) in [
            (
                change().attribute("rating", &[(1 << 53) + 1]),
                "cannot hold 9007199254740993",
            ),
            (
                change().attribute("time", &[u64::MAX]),
                "is I64, which cannot hold",
            ),
            (change().typed_attribute("doc", &[-1]), "cannot hold -1"),
            (
                change().typed_attribute("doc", &[2f64.powi(64)]),
                "cannot hold",
            ),
            (
                change().typed_attribute("time", &[f64::INFINITY]),
                "cannot hold inf",
            ),
            (change().typed_attribute("rating", &[f32::NAN]), "NaN"),
        ] {
            assert_invalid(index.write(refused), text);
        }
        assert_invalid(
            index.count_where(Filter::new("time", Less(0.5))),
            "cannot hold 0.5",
        );
        assert_invalid(
            index.count_where(Filter::new("rating", Less(f64::NAN))),
            "NaN",
        );
        Ok(())
    });
}

#[test]
fn input_of_the_wrong_kind_or_length_is_refused() {
    on_each_backend(|rig| {
        let (model, index) = Model::filled(rig, &mut Dice(5))?;
        let change = || Transaction::replace(&[0]);
        for (refused, text) in [
            (
                change().terms("terms", &[1], &[1.0, 2.0], &[2]),
                "1 terms, but 2 weights",
            ),
            (
                change().terms("terms", &[1], &[1.0], &[2]),
                "counts add up to 2",
            ),
            (change().terms("terms", &[1, 1], &[1.0, 2.0], &[2]), "twice"),
            (change().terms("terms", &[300], &[1.0], &[1]), "300"),
            (change().terms("cause", &[1], &[1.0], &[1]), "use vectors()"),
            (change().tokens("terms", &[1.0], &[1]), "use terms()"),
            (change().vectors("terms", &[1.0; 300]), "use terms()"),
            (
                change().optional_vectors("effect", &[], &[true]),
                "has 0 vectors",
            ),
            (
                change().optional_vectors("effect", &[1.0; DIM], &[]),
                "says of 0",
            ),
            (
                change().optional_vectors("cause", &[], &[false]),
                "optional",
            ),
        ] {
            assert_invalid(index.write(refused), text);
        }
        let faulty = Query::default().terms("terms", &[1, 2], &[1.0, f32::NAN], &[1, 1]);
        assert_invalid(index.query(&faulty, 1), "query 1 has a NaN");
        assert_invalid(index.count_where(faulty), "searches nothing");
        assert_invalid(
            index.count_where(Filter::each("doc", &[Equal(1)])),
            "0 queries",
        );
        assert_invalid(index.get_vectors("terms", &[0]), "holds terms");
        assert_invalid(index.get_terms("cause", &[0]), "\"cause\" holds");
        assert_invalid(
            index.query(&Query::by_ids(&[0]).space_from("cause", "terms"), 1),
            "terms",
        );
        assert_invalid(index.remove_where(Query::by_ids(&[0])), "searches nothing");
        model.assert_is(&index)
    });
}
