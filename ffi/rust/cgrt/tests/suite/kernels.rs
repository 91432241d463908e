use crate::support::*;
use cgrt::*;

const DIM: usize = 40;

fn softmax_of(scores: &[f64]) -> Vec<f64> {
    let largest = scores.iter().copied().fold(f64::MIN, f64::max);
    let sum: f64 = scores.iter().map(|score| (score - largest).exp()).sum();
    scores
        .iter()
        .map(|score| (score - largest).exp() / sum)
        .collect()
}

fn columns_of(values: &[f32], width: usize, range: std::ops::Range<usize>) -> Vec<f32> {
    values
        .chunks(width)
        .flat_map(|row| row[range.clone()].to_vec())
        .collect()
}

#[test]
fn similarity_matches_float64_on_views_with_gaps() {
    on_each_backend(|rig| {
        let (wide, corpus) = (random(20 * (DIM + 3), 1), random(50 * DIM, 2));
        let want = cosines(&columns_of(&wide, DIM + 3, 3..DIM + 3), &corpus, DIM);
        let (wide, on_device) = (rig.upload(&wide), rig.upload(&corpus));
        let (queries, rows) = (wide.matrix(DIM + 3)?.columns(3..)?, on_device.matrix(DIM)?);
        let mut scores = rig.zeros(20 * 51);
        let view = scores.matrix_mut(51)?.columns(..50)?;
        Similarity::compute(&rig.stream, queries, rows, view, Default::default())?;
        assert_close(&columns_of(&rig.values(&scores), 51, 0..50), &want);
        assert_eq!(columns_of(&rig.values(&scores), 51, 50..51), [0.0; 20]);

        let doubled: Vec<_> = corpus
            .chunks(DIM)
            .map(|row| 2.0 * dot(row, row).sqrt() as f32)
            .collect();
        let prepared = Similarity::with_norms(&rig.stream, rows, (&rig.upload(&doubled)).into())?;
        let mut scores = rig.zeros(20 * 50);
        prepared.run(
            &rig.other,
            queries,
            scores.matrix_mut(50)?,
            Default::default(),
        )?;
        assert_close(
            &rig.values(&scores),
            &Vec::from_iter(want.iter().map(|x| x / 2.0)),
        );
        Ok(())
    });
}

#[test]
fn hopfield_matches_float64() {
    let (queries, patterns, beta) = (random(9 * DIM, 3), random(70 * DIM, 4), 0.5);
    let (mut weights, mut outputs, mut energies) = (Vec::new(), Vec::new(), Vec::new());
    for query in queries.chunks(DIM) {
        let scores: Vec<_> = patterns
            .chunks(DIM)
            .map(|row| beta * dot(query, row))
            .collect();
        let row = softmax_of(&scores);
        outputs.extend((0..DIM).map(|d| {
            (0..70)
                .map(|p| row[p] * f64::from(patterns[p * DIM + d]))
                .sum::<f64>()
        }));
        energies.push(dot(query, query) / 2.0 - (scores[0] - row[0].ln()) / beta);
        weights.extend(row);
    }
    on_each_backend(|rig| {
        let (queries, patterns) = (rig.upload(&queries), rig.upload(&patterns));
        let (queries, patterns) = (queries.matrix(DIM)?, patterns.matrix(DIM)?);
        let (mut output, mut attention, mut energy) =
            (rig.zeros(9 * DIM), rig.zeros(9 * 70), rig.zeros(9));
        let options = HopfieldOptions::default()
            .beta(beta)
            .attention(attention.matrix_mut(70)?)
            .energies(energy.matrix_mut(1)?);
        Hopfield::compute(
            &rig.other,
            queries,
            patterns,
            output.matrix_mut(DIM)?,
            options,
        )?;
        assert_close(&rig.values(&output), &outputs);
        assert_close(&rig.values(&attention), &weights);
        assert_close(&rig.values(&energy), &energies);

        let (mut again, options) = (rig.zeros(9 * DIM), HopfieldOptions::default().beta(beta));
        Hopfield::new(&rig.stream, patterns)?.run(
            &rig.other,
            queries,
            again.matrix_mut(DIM)?,
            options,
        )?;
        assert_close(&rig.values(&again), &outputs);
        Ok(())
    });
}

/// For two experts of 5 and 3 values.
fn fused(input: &[f32], gates: &[f32], weights: &[f32]) -> Vec<f64> {
    let output = |row: &[f32], o: usize| -> f64 {
        let shares = softmax_of(&[gates[o].into(), gates[DIM + o].into()]);
        (0..8)
            .map(|i| shares[i / 5] * f64::from(row[i]) * f64::from(weights[i * DIM + o]))
            .sum()
    };
    input
        .chunks(8)
        .flat_map(|row| (0..DIM).map(move |o| output(row, o)))
        .collect()
}

#[test]
fn fusion_matches_float64_padded_and_after_an_update() {
    let (padded, weights) = (random(6 * 10, 5), random(10 * DIM, 6));
    let (gates, later_gates) = (random(2 * DIM, 7), random(2 * DIM, 8));
    let input = columns_of(&padded, 10, 0..8);
    on_each_backend(|rig| {
        let [x, g, later, w] = [&padded, &gates, &later_gates, &weights].map(|it| rig.upload(it));
        let (x, g, w) = (x.matrix(10)?, g.matrix(DIM)?, w.matrix(DIM)?);
        let (mut first, mut second) = (rig.zeros(6 * DIM), rig.zeros(6 * DIM));
        let experts = Experts::new(&[5, 3]);
        let with_padding = experts.clone().padded_input(5).padded_weights(5);
        Fusion::compute(&rig.stream, &with_padding, x, g, w, first.matrix_mut(DIM)?)?;
        assert_close(&rig.values(&first), &fused(&input, &gates, &weights));

        let mut fusion = Fusion::new(&rig.stream, experts, g, w.rows(..8)?)?;
        delay(&rig.other);
        fusion.run(&rig.other, x.columns(..8)?, first.matrix_mut(DIM)?)?;
        fusion.update(&rig.stream, Some(later.matrix(DIM)?), None)?;
        fusion.run(&rig.other, x.columns(..8)?, second.matrix_mut(DIM)?)?;
        assert_close(&rig.values(&first), &fused(&input, &gates, &weights));
        assert_close(&rig.values(&second), &fused(&input, &later_gates, &weights));
        Ok(())
    });
}

#[test]
fn gemm_and_softmax_match_float64() {
    let (a, b) = (random(3 * DIM, 9), random(7 * DIM, 10));
    let product: Vec<_> = a
        .chunks(DIM)
        .flat_map(|x| b.chunks(DIM).map(|y| 0.25 * dot(x, y)))
        .collect();
    let want: Vec<_> = product.chunks(7).flat_map(softmax_of).collect();
    on_each_backend(|rig| {
        let (a, b, mut c, mut apart) =
            (rig.upload(&a), rig.upload(&b), rig.zeros(21), rig.zeros(21));
        let options = GemmOptions::default().alpha(0.25).transpose_b(true);
        gemm(
            &rig.stream,
            a.matrix(DIM)?,
            b.matrix(DIM)?,
            c.matrix_mut(7)?,
            options,
        )?;
        assert_close(&rig.values(&c), &product);
        softmax(&rig.other, c.matrix(7)?, apart.matrix_mut(7)?)?;
        softmax_in_place(&rig.stream, c.matrix_mut(7)?)?;
        assert_close(&rig.values(&apart), &want);
        assert_close(&rig.values(&c), &want);
        Ok(())
    });
}

#[cfg(feature = "half")]
#[test]
fn gemm_takes_half_precision() {
    fn check<T: Float + PartialEq>(rig: &Rig, of: fn(f32) -> T) -> Result<()> {
        let (a, mut c) = (rig.upload(&[1.0, 2.0, 3.0, 4.0].map(of)), rig.zeros(4));
        gemm(
            &rig.stream,
            a.matrix(2)?,
            a.matrix(2)?,
            c.matrix_mut(2)?,
            Default::default(),
        )?;
        assert!(rig.values(&c) == [7.0, 10.0, 15.0, 22.0].map(of));
        Ok(())
    }
    on_each_backend(|rig| check(rig, half::f16::from_f32).and(check(rig, half::bf16::from_f32)));
}

#[test]
fn every_shape_is_checked() {
    on_each_backend(|rig| {
        let (stream, input) = (&rig.stream, rig.zeros::<f32>(12));
        let (mut output, mut more) = (rig.zeros::<f32>(12), rig.zeros::<f32>(12));
        let (tall, wide) = (input.matrix(3)?, input.matrix(4)?);
        let mut out = output.matrix_mut(4)?;
        let plain = SimilarityOptions::default();
        assert_invalid(
            Similarity::compute(stream, tall, wide, out.reborrow(), plain),
            "queries is 4 x 3, but must be 4 x 4",
        );
        assert_invalid(
            Similarity::compute(stream, wide, wide, out.reborrow(), plain),
            "scores is 3 x 4, but must be 3 x 3",
        );
        for norms in [plain.query_norms(wide), plain.corpus_norms(wide)] {
            assert_invalid(
                Similarity::compute(stream, wide, wide, out.reborrow().columns(..3)?, norms),
                "norms has 12 values",
            );
        }
        let prepared = Similarity::new(stream, wide)?;
        assert_invalid(
            prepared.run(stream, wide, out.reborrow(), plain.corpus_norms(wide)),
            "with_norms",
        );

        assert_invalid(
            Hopfield::compute(stream, tall, tall, out.reborrow(), Default::default()),
            "output is 3 x 4",
        );
        let options = HopfieldOptions::default().attention(more.matrix_mut(4)?);
        assert_invalid(
            Hopfield::compute(stream, wide, wide, out.reborrow(), options),
            "attention is 3 x 4",
        );
        let options = HopfieldOptions::default()
            .steps(5)
            .energies(more.matrix_mut(4)?);
        assert_invalid(
            Hopfield::compute(stream, wide, wide, out.reborrow(), options),
            "must have 15",
        );

        let new = |dims: &[usize], gates| Fusion::new(stream, Experts::new(dims), gates, wide);
        assert_invalid(new(&[1, 2], wide), "gates is 3 x 4, but must be 2 x 4");
        assert_invalid(new(&[usize::MAX, 2, 2], wide), "weights is 3 x 4");
        assert_invalid(
            new(&[1, 1, 1], wide)?.run(stream, wide, out.reborrow()),
            "input is 3 x 4, but must be 3 x 3",
        );
        assert_invalid(
            gemm(stream, wide, wide, out.reborrow(), Default::default()),
            "b is 3 x 4, but must be 4 x 4",
        );
        assert_invalid(
            gemm(stream, wide, tall, out.reborrow(), Default::default()),
            "c is 3 x 4",
        );
        assert_invalid(softmax(stream, tall, out), "output is 3 x 4");
        Ok(())
    });
}
