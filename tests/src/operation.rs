//! What a caller may do, and how often.

use fastrand::Rng;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Operation {
    Get,
    GetMany,
    Load,
    LoadOwned,
    LoadMany,
    Reload,
    Commit,
    Set,
    SetMany,
    Take,
    Touch,
    Invalidate,
    InvalidateMany,
    InvalidateGroup,
    Bump,
    Clear,
    Purge,
    Generation,
    Epoch,
}

const WEIGHTS: [(Operation, usize); 19] = {
    use Operation::*;
    [
        (Get, 24),
        (GetMany, 4),
        (Load, 22),
        (LoadOwned, 6),
        (LoadMany, 4),
        (Reload, 3),
        (Commit, 5),
        (Set, 5),
        (SetMany, 1),
        (Take, 4),
        (Touch, 4),
        (Invalidate, 7),
        (InvalidateMany, 1),
        (InvalidateGroup, 2),
        (Bump, 11),
        (Clear, 5),
        (Purge, 1),
        (Generation, 4),
        (Epoch, 1),
    ]
};

impl Operation {
    pub(crate) fn random(random: &mut Rng) -> Self {
        let mut draw = random.usize(..WEIGHTS.iter().map(|(_, weight)| weight).sum::<usize>());
        let is_drawn =
            |(_, weight): &&(_, usize)| draw.checked_sub(*weight).map(|d| draw = d).is_none();
        WEIGHTS.iter().find(is_drawn).expect("the draw is below the sum").0
    }

    /// One that invalidates nothing.
    pub(crate) fn random_read(random: &mut Rng) -> Self {
        match random.u8(..16) {
            0 => Self::LoadMany,
            1..3 => Self::Load,
            3..5 => Self::GetMany,
            _ => Self::Get,
        }
    }
}
