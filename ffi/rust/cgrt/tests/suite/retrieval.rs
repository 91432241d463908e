use crate::futures::block_on;
use crate::model::*;
use crate::support::*;
use cgrt::*;

const IDS: u64 = 600;
const HIDDEN: f64 = f64::NEG_INFINITY;

/// Some of its rows have been removed or written again.
fn used_index(rig: &Rig, placement: Placement, dice: &mut Dice) -> Result<(Index, Model)> {
    let (index, mut model) = (
        Index::with_schema(&rig.gpu, &schema(placement))?,
        Model::default(),
    );
    model.upsert(&index, &Vec::from_iter(0..IDS), dice)?;
    (0..8).try_for_each(|_| model.change(&index, IDS, dice))?;
    Ok((index, model))
}

fn holds(condition: Condition, value: u64) -> bool {
    match condition {
        Condition::Equal(it) => value == it,
        Condition::NotEqual(it) => value != it,
        Condition::Less(it) => value < it,
        Condition::LessOrEqual(it) => value <= it,
        Condition::Greater(it) => value > it,
        Condition::GreaterOrEqual(it) => value >= it,
        Condition::In(values) => values.contains(&value),
        Condition::AllBits(bits) => value & bits == bits,
        Condition::AnyBits(bits) => value & bits != 0,
        Condition::NoBits(bits) => value & bits == 0,
        _ => unreachable!(),
    }
}

struct Filters {
    conditions: Vec<(usize, Condition<'static>)>,
    among: Option<(Vec<u64>, IdSet)>,
    exclude: (Vec<u64>, IdSet),
    uses_sets: bool,
}

impl Filters {
    fn new(rig: &Rig, dice: &mut Dice) -> Result<Self> {
        use Condition::*;
        let (session, bits) = (dice.below(7), dice.below(8) << 61);
        let mut conditions = vec![
            (0, Equal(session)),
            (0, NotEqual(session)),
            (0, Less(session)),
            (0, LessOrEqual(session)),
            (1, Greater(bits)),
            (1, GreaterOrEqual(bits)),
            (0, In(&[4, 1, 9])),
            (0, In(&[])),
            (1, AllBits(bits)),
            (1, AnyBits(bits)),
            (1, NoBits(bits)),
        ];
        conditions.retain(|_| dice.below(12) == 0);
        let mut some_ids = |rarity| -> Result<_> {
            let ids = dice.ids(IDS + 50, rarity);
            IdSet::new(&rig.gpu, &ids).map(|set| (ids, set))
        };
        let (mut among, exclude) = (
            vec![some_ids(2)?, some_ids(60)?, some_ids(9999)?],
            some_ids(9)?,
        );
        among.truncate(dice.below(7).saturating_sub(3) as usize);
        Ok(Self {
            conditions,
            among: among.pop(),
            exclude,
            uses_sets: dice.below(2) == 0,
        })
    }

    fn query<'a>(&'a self) -> Query<'a> {
        let ids = |(list, set): &'a (Vec<u64>, IdSet)| -> Ids {
            if self.uses_sets {
                set.into()
            } else {
                list.into()
            }
        };
        let mut query = Query::default().exclude(ids(&self.exclude));
        for &(attribute, condition) in &self.conditions {
            query = query.filter(ATTRIBUTES[attribute], condition);
        }
        self.among.iter().map(ids).fold(query, Query::among)
    }

    fn ranking(&self, model: &Model, score: impl Fn(&Row) -> f64) -> Vec<(u64, f64)> {
        model.ranking(|id, row| {
            let passes = self
                .conditions
                .iter()
                .all(|&(it, test)| holds(test, row.attributes[it]))
                && self.among.iter().all(|(ids, _)| ids.contains(&id))
                && !self.exclude.0.contains(&id);
            if passes {
                score(row)
            } else {
                HIDDEN
            }
        })
    }
}

/// Runs on a used index, and on a copy of it that was loaded with its rows on the host.
fn for_random_queries(test: impl Fn(&Index, &Model, &Filters, &[Row], &mut Dice) -> Result<()>) {
    on_each_backend(|rig| {
        let dice = &mut Dice(16);
        let (index, model) = used_index(rig, Placement::Device, dice)?;
        let on_host = LoadOptions::default().placement(Placement::Host);
        let copy = Index::from_bytes(&rig.gpu, &index.to_bytes()?, on_host)?;
        for round in 0..40 {
            println!("round {round}");
            let questions = Vec::from_iter((0..[1, 2, 11][round % 3]).map(|_| dice.row(1)));
            test(
                [&index, &copy][round % 2],
                &model,
                &Filters::new(rig, dice)?,
                &questions,
                dice,
            )?;
        }
        Ok(())
    });
}

#[test]
fn one_space_matches_float64_for_top_k_thresholds_ranges_and_scores() {
    for_random_queries(|index, model, filters, questions, dice| {
        let (space, k) = (
            dice.below(3) as usize,
            [1, 10, 3000][dice.below(3) as usize],
        );
        let (batch, sign) = (Batch::new(questions), [1.0, -1.0, 1.0][space]);
        // The last two are scores that some rows have exactly.
        let threshold = [0.2345, 4.0, 1.5][space];
        let query = batch.ask(filters.query(), space);
        let (best, in_range) = (
            index.query(&query, k)?,
            index.range_query(&query, threshold)?,
        );
        let good = index.query(&query.threshold(threshold), k)?;
        let ids = Vec::from_iter(model.rows.keys().rev().step_by(37).copied());
        let scores = index.score(&batch.ask(Query::default(), space), &ids)?;
        for (number, question) in questions.iter().enumerate() {
            let mut ranking = filters.ranking(model, |row| row.score(question, space));
            assert_best(&best[number], &ranking, k, sign);
            ranking.retain(|it| it.1 >= sign * f64::from(threshold));
            assert_best(&good[number], &ranking, k, sign);
            assert_best(&in_range[number], &ranking, usize::MAX, sign);
            for (id, &got) in ids.iter().zip(&scores[number * ids.len()..]) {
                let (got, want) = (f64::from(got), sign * model.rows[id].score(question, space));
                assert!(
                    got == want || (got - want).abs() <= 1e-5,
                    "{got}, not {want}"
                );
            }
        }
        Ok(())
    });
}

fn some_weights(dice: &mut Dice) -> Vec<(usize, f64)> {
    let mut weights = vec![(TEXT, 3.0), (CODE, 0.25), (WORDS, 0.5)];
    weights.rotate_left(dice.below(3) as usize);
    weights.truncate(1 + dice.below(3) as usize);
    weights
}

fn weighted<'a>(query: Query<'a>, batch: &'a Batch, weights: &[(usize, f64)]) -> Query<'a> {
    let add = |query, &(space, weight)| batch.ask(query, space).weight(weight);
    weights.iter().fold(query, add)
}

#[test]
fn a_weighted_sum_matches_float64() {
    for_random_queries(|index, model, filters, questions, dice| {
        let (batch, weights) = (Batch::new(questions), some_weights(dice));
        let found = index.query(&weighted(filters.query(), &batch, &weights), 20)?;
        assert_eq!(found.len(), questions.len());
        for (hits, question) in found.iter().zip(questions) {
            let sum = |row: &Row| {
                weights
                    .iter()
                    .map(|it| it.1 * row.score(question, it.0))
                    .sum()
            };
            assert_best(hits, &filters.ranking(model, sum), 20, 1.0);
        }
        Ok(())
    });
}

#[test]
fn rank_fusion_matches_float64() {
    for_random_queries(|index, model, filters, questions, dice| {
        let (batch, weights) = (Batch::new(questions), some_weights(dice));
        let (depth, rrf_k) = (
            1 + dice.below(90) as usize,
            [60.0, 2.0][dice.below(2) as usize],
        );
        let query = weighted(filters.query(), &batch, &weights).fuse_ranks(depth);
        let found = index.query(
            &if rrf_k == 60.0 {
                query
            } else {
                query.rrf_k(rrf_k)
            },
            30,
        )?;
        assert_eq!(found.len(), questions.len());
        for (hits, question) in found.iter().zip(questions) {
            let mut sums = std::collections::HashMap::new();
            for &(space, weight) in &weights {
                let ranking = filters.ranking(model, |row| row.score(question, space));
                for (rank, (id, _)) in (1..).zip(ranking).take(depth) {
                    *sums.entry(id).or_insert(0.0) += weight / (rrf_k + f64::from(rank));
                }
            }
            assert_best(
                hits,
                &model.ranking(|id, _| *sums.get(&id).unwrap_or(&HIDDEN)),
                30,
                1.0,
            );
        }
        Ok(())
    });
}

#[test]
fn stored_rows_are_queries_and_make_a_neighbour_graph() {
    on_each_backend(|rig| {
        let (index, model) = used_index(rig, Placement::Host, &mut Dice(3))?;
        let others = |own: u64| {
            let is_allowed = |id, row: &Row| id != own && row.attributes[0] != 2;
            model.ranking(|id, row| {
                if is_allowed(id, row) {
                    row.score(&model.rows[&own], CODE)
                } else {
                    HIDDEN
                }
            })
        };
        let in_code = |query: Query<'static>| {
            query
                .space("code")
                .filter("session", Condition::NotEqual(2))
        };
        let (ids, mut last) = (index.ids()?, (0, 0));
        let graph = index.neighbour_graph(&in_code(Query::default()), 5, |done, total| {
            last = (done as usize, total as usize);
            true
        })?;
        assert_eq!(Vec::from_iter(graph.iter().map(|it| it.id)), ids);
        assert_eq!(last, (ids.len(), ids.len()));
        graph
            .iter()
            .for_each(|it| assert_best(&it.hits, &others(it.id), 5, -1.0));

        let flat = index.neighbour_lists(&in_code(Query::default()), 5, |_, _| true)?;
        assert_eq!((flat.row_ids(), flat.len()), (&ids[..], ids.len()));
        assert!((0..flat.len()).all(|it| flat.hits(it).eq(graph[it].hits.iter().copied())));

        let by_id = Query::by_ids(&ids[7..9]).space("code");
        let few = index.query_lists(&by_id.clone().among(&ids[8..9]), 3)?;
        assert_eq!((few.ids(1), few.scores(1)), (&ids[8..9], &[0.0][..]));
        assert!(few.len() == 2 && few.row_ids().is_empty());
        assert_eq!(
            index.query(&by_id, 1)?[1],
            [Hit {
                id: ids[8],
                score: 0.0
            }]
        );
        let by_id = by_id
            .exclude_self()
            .filter("session", Condition::NotEqual(2));
        assert_eq!(index.query(&by_id, 5)?[1], graph[8].hits);
        let missing = index.query(&Query::by_ids(&[IDS]).space("text"), 1);
        assert!(missing.unwrap_err().is_missing_id());
        let stopped = index.neighbour_graph(&in_code(Query::default()), 5, |_, _| false);
        assert_fails(stopped, ErrorCode::Cancelled, "");
        Ok(())
    });
}

#[test]
fn a_query_on_the_device_can_be_queued_and_captured() {
    on_each_backend(|rig| {
        let dice = &mut Dice(5);
        let (index, mut model) = used_index(rig, Placement::Device, dice)?;
        let batch = Batch::new(&[dice.row(1)]);
        let (text, code) = (
            rig.upload(&batch.vectors[TEXT]),
            rig.upload(&batch.vectors[CODE]),
        );
        let query = Query::default()
            .vectors("text", text.matrix(19)?)
            .vectors("code", code.matrix(8)?);
        let (mut ids, mut scores) = (rig.zeros(4), rig.zeros(4));
        let on_host = batch.ask(batch.ask(Query::default(), TEXT), CODE);
        assert_invalid(
            index.query_into(&on_host, ids.matrix_mut(4)?, scores.matrix_mut(4)?, None),
            "upload them",
        );
        let mut graph = Graph::capture(&rig.stream, || {
            index.query_into(&query, ids.matrix_mut(4)?, scores.matrix_mut(4)?, None)
        })?;
        for _ in 0..6 {
            graph.launch(&rig.other)?;
            let want = index.query(&on_host, 4)?.remove(0);
            assert_eq!(index.query(&query, 4)?[0], want);
            assert_eq!(
                rig.values(&ids),
                Vec::from_iter(want.iter().map(|hit| hit.id))
            );
            model.change(&index, 3 * IDS, dice)?;
        }
        let profile = index.search_profile()?;
        assert!(
            profile.rows_searched > 0 && profile.rows_in_float64 > 0,
            "{profile:?}"
        );
        Ok(())
    });
}

#[test]
fn a_bad_query_gets_an_error_that_names_the_cause() {
    on_each_backend(|rig| {
        let (index, _) = used_index(rig, Placement::Device, &mut Dice(7))?;
        let code = || Query::default().vectors("code", &[1.0; 16]);
        let (mut values, refuses) = ([1.0; 48], |query: Query, text| {
            assert_invalid(index.query(&query, 1), text)
        });
        values[41] = f32::NAN;
        refuses(
            Query::default().vectors("code", &values),
            "query 5 has a NaN",
        );
        refuses(
            Query::default().tokens("words", &values, &[2, 1]),
            "query 1 has a NaN",
        );
        refuses(
            Query::default().tokens("words", &values, &[usize::MAX, 4]),
            "3 tokens",
        );
        refuses(Query::default().vectors("words", &values), "use tokens()");
        refuses(
            Query::default().tokens("code", &values, &[6]),
            "use vectors()",
        );
        refuses(
            Query::default().vectors("txet", &values),
            "no space \"txet\"",
        );
        refuses(Query::new(&values), "name one of");
        refuses(code().vectors("text", &[1.0; 20]), "not whole rows of 19");
        refuses(code().vectors("text", &[1.0; 19]), "2 queries, but 1");
        refuses(code().filter("colour", Condition::Equal(1)), "colour");
        refuses(code().weight(f64::NAN), "weight");
        refuses(code().weight(-1.0), "weight");
        refuses(code().threshold(f32::NAN), "threshold");
        refuses(code().exclude(&[1]).exclude(&[2]), "one list");
        refuses(code().rrf_k(1.0), "fuse_ranks");
        refuses(code().fuse_ranks(0), "depth");
        refuses(code().space("text"), "");
        refuses(Query::default(), "");
        assert_invalid(index.search(&[1.0; 19], 1), "one dense space");
        let foreign = IdSet::new(&context_on(Backend::Cpu), &[1])?;
        refuses(code().among(&foreign), "context");

        let on_device = rig.upload(&values);
        let query = Query::default().vectors("code", on_device.matrix(8)?);
        assert_invalid(index.query(&query, 1), "query 5 has a NaN");
        assert_invalid(index.range_query(&query, 1.0), "query 5 has a NaN");
        assert_invalid(index.score(&query, &index.ids()?[..2]), "query 5 has a NaN");
        assert!(index
            .query(&Query::default().vectors("code", &[]), 1)?
            .is_empty());
        Ok(())
    });
}

#[test]
fn each_query_of_a_batch_can_have_its_own_filters_and_ids_to_score() {
    on_each_backend(|rig| {
        let dice = &mut Dice(9);
        let (index, model) = used_index(rig, Placement::Device, dice)?;
        let questions = [(); 3].map(|()| dice.row(1));
        let (among, exclude) = (
            [2, 3, 9999].map(|it| dice.ids(IDS, it)),
            [9999, 2, 5].map(|it| dice.ids(IDS, it)),
        );
        let sessions = [
            Condition::In(&[1, 2]),
            Condition::In(&[3]),
            Condition::In(&[]),
        ];
        let flags = [1, 2, 4].map(|bit| Condition::NoBits(bit << 61));
        let batch = Batch::new(&questions);
        let query = || batch.ask(Query::default(), TEXT);
        let filtered = (query().among_each(&among).exclude_each(&exclude))
            .filter_each("session", &sessions)
            .filter_each("flags", &flags);
        let found = index.query(&filtered, 9)?;
        let awaited = index.query_async(&filtered, 9);
        drop(filtered);
        assert_eq!(block_on(awaited)?, found);
        for (number, question) in questions.iter().enumerate() {
            let ranking = model.ranking(|id, row| {
                let passes = among[number].contains(&id)
                    && !exclude[number].contains(&id)
                    && holds(sessions[number], row.attributes[0])
                    && holds(flags[number], row.attributes[1]);
                if passes {
                    row.score(question, TEXT)
                } else {
                    HIDDEN
                }
            });
            assert_best(&found[number], &ranking, 9, 1.0);
        }
        let ids = [
            found[0][1].id,
            u64::MAX,
            found[1][0].id,
            found[1][2].id,
            u64::MAX,
            u64::MAX,
        ];
        let none = f32::NEG_INFINITY;
        let scores = [
            found[0][1].score,
            none,
            found[1][0].score,
            found[1][2].score,
            none,
            none,
        ];
        assert_eq!(index.score_own(&query(), &ids, 2)?, scores);

        assert_invalid(index.score_own(&query(), &ids, 3), "3 x 3");
        let refuses = |query: Query, text| assert_invalid(index.query(&query, 1), text);
        refuses(
            query().among_each(&among[..2]),
            "3 queries, but among_each() has 2",
        );
        refuses(query().exclude_each(&exclude).exclude(&[1]), "one list");
        refuses(
            query().filter_each("flags", &flags[..1]),
            "filter_each() has 1",
        );
        refuses(
            query().filter_each("flags", &[flags[0], flags[1], sessions[0]]),
            "several kinds",
        );
        Ok(())
    });
}

#[test]
fn defaults_fuse_deeply_and_a_space_of_weight_0_is_off() {
    on_each_backend(|rig| {
        let dice = &mut Dice(10);
        let (index, _) = used_index(rig, Placement::Device, dice)?;
        let batch = Batch::new(&[(); 8].map(|()| dice.row(1)));
        let both = || weighted(Query::default(), &batch, &[(TEXT, 1.0), (CODE, 1.0)]);
        let deep = index.query(&both().fuse_ranks(1000), 1)?;
        assert_eq!(index.query(&both().fuse_ranks(None), 1)?, deep);
        assert_ne!(index.query(&both().fuse_ranks(1), 1)?, deep);

        let alone = index.query(&batch.ask(Query::default(), CODE).threshold(9.0), 600)?;
        let with_off = weighted(Query::default(), &batch, &[(CODE, 1.0), (WORDS, 0.0)]);
        assert_eq!(index.query(&with_off.threshold(9.0), 600)?, alone);
        assert!(alone.concat().iter().any(|hit| hit.score > 0.0));
        Ok(())
    });
}

#[test]
fn an_awaited_query_outlives_all_that_it_was_given() {
    on_each_backend(|rig| {
        let dice = &mut Dice(11);
        let (index, _) = used_index(rig, Placement::Device, dice)?;
        let mut awaited = Vec::new();
        for round in 0..60 {
            let batch = Batch::new(&Vec::from_iter((0..round % 4).map(|_| dice.row(1))));
            let (filters, ids) = (Filters::new(rig, dice)?, index.ids()?);
            let query = match round % 5 {
                0 => Query::by_ids(&ids[..3]).space("text"),
                _ => weighted(filters.query(), &batch, &some_weights(dice)),
            };
            awaited.push((index.query(&query, 7)?, index.query_async(&query, 7)));
        }
        let with_progress = Query::default()
            .vectors("code", &[0.0; 8])
            .progress(&|_, _| true);
        assert_invalid(block_on(index.query_async(&with_progress, 1)), "progress");
        let missing = block_on(index.query_async(&Query::by_ids(&[IDS]).space("text"), 1));
        assert!(missing.unwrap_err().is_missing_id());
        drop(index);
        for (want, task) in awaited {
            assert_eq!(block_on(task)?, want);
        }
        Ok(())
    });
}
