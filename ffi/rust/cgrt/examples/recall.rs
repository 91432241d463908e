//! A small vector memory. Two experts' embeddings of each memory are fused into one vector, which
//! an index finds again from a noisy cue, and a Hopfield network restores.

use cgrt::{
    Context, Experts, Fusion, Hopfield, HopfieldOptions, Index, Metric, Pool, PoolConfig,
    StreamRole,
};

const EXPERT_DIMS: [usize; 2] = [96, 32];
const INPUT_DIM: usize = EXPERT_DIMS[0] + EXPERT_DIMS[1];
const DIM: usize = 256;
const MEMORIES: usize = 2000;
const CUES: usize = 16;

/// Seeded values from -1 to 1.
fn noise(count: usize, mut seed: u64) -> Vec<f32> {
    let mut next = || {
        seed = seed
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (seed >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..count).map(|_| next()).collect()
}

fn cosine(a: &[f32], b: &[f32]) -> f64 {
    let dot = |a: &[f32], b: &[f32]| -> f64 {
        a.iter()
            .zip(b)
            .map(|(&x, &y)| f64::from(x) * f64::from(y))
            .sum()
    };
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()
}

fn main() -> cgrt::Result<()> {
    let gpu = Context::new()?;
    println!("Running on {}", gpu.device_info()?.name);
    let stream = gpu.stream(StreamRole::Embedding)?;
    let pool = Pool::with_config(&gpu, &PoolConfig::default().initial_size(0))?;

    let gates = pool.upload(&stream, &noise(EXPERT_DIMS.len() * DIM, 1))?;
    let weights = pool.upload(&stream, &noise(INPUT_DIM * DIM, 2))?;
    let experts = Experts::new(&EXPERT_DIMS);
    let fusion = Fusion::new(&stream, experts, gates.matrix(DIM)?, weights.matrix(DIM)?)?;
    let fuse = |embeddings: &[f32]| -> cgrt::Result<_> {
        let input = pool.upload(&stream, embeddings)?;
        let mut fused = pool.zeros(&stream, embeddings.len() / INPUT_DIM * DIM)?;
        fusion.run(&stream, input.matrix(INPUT_DIM)?, fused.matrix_mut(DIM)?)?;
        Ok(fused)
    };

    // Cue i is memory i under noise that is nearly as strong.
    let embeddings = noise(MEMORIES * INPUT_DIM, 3);
    let damage = noise(CUES * INPUT_DIM, 4);
    let damaged: Vec<f32> = embeddings
        .iter()
        .zip(damage)
        .map(|(x, n)| x + 0.8 * n)
        .collect();
    let (memories, cues) = (fuse(&embeddings)?, fuse(&damaged)?);

    // The index and the network run on other streams, which wait for the slices by themselves.
    let ids: Vec<u64> = (0..MEMORIES as u64).collect();
    let index = Index::new(&gpu, DIM, Metric::Cosine)?;
    index.add(&ids, memories.matrix(DIM)?)?;
    let found = index.search_batch(cues.matrix(DIM)?, 3)?;

    let recalling = gpu.stream(StreamRole::Hopfield)?;
    let network = Hopfield::new(&recalling, memories.matrix(DIM)?)?;
    let mut recalled = pool.zeros(&recalling, CUES * DIM)?;
    let options = HopfieldOptions::default().beta(0.1).steps(2);
    network.run(
        &recalling,
        cues.matrix(DIM)?,
        recalled.matrix_mut(DIM)?,
        options,
    )?;

    let [memories, cues, recalled] = [
        stream.to_vec(&memories)?,
        stream.to_vec(&cues)?,
        stream.to_vec(&recalled)?,
    ];
    for (i, hits) in found.iter().enumerate() {
        let row = i * DIM..(i + 1) * DIM;
        let before = cosine(&cues[row.clone()], &memories[row.clone()]);
        let after = cosine(&recalled[row.clone()], &memories[row]);
        println!(
            "cue {i:2}: found memory {:2}, cosine {before:.3}; restored to {after:.3}",
            hits[0].id
        );
        assert_eq!(hits[0].id, i as u64);
        assert!((f64::from(hits[0].score) - before).abs() <= 1e-5);
        assert!(before < 0.9 && after > 0.999);
    }
    println!("All {CUES} memories were found and restored.");
    Ok(())
}
